# @package _global_
# No training: scores the checkpoints that Li et al. 2025 (arXiv:2505.20196) released, with their base as step 0.
defaults:
  - parts/temporal_forgetting_setup
  - _self_

checkpoints:
  - UWNSL/Qwen2.5-7B-deepscaler_4k_step_32
  - UWNSL/Qwen2.5-7B-deepscaler_4k_step_64
  - UWNSL/Qwen2.5-7B-deepscaler_4k_step_96
  - UWNSL/Qwen2.5-7B-deepscaler_4k_step_128
  - UWNSL/Qwen2.5-7B-deepscaler_4k_step_160
  - UWNSL/Qwen2.5-7B-deepscaler_4k_step_192
  - UWNSL/Qwen2.5-7B-deepscaler_4k_step_224
  - UWNSL/Qwen2.5-7B-deepscaler_4k_step_256
