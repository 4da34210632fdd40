# @package _global_
# Baseline, then math fine-tuning, then recovery on ARC: does reasoning about science fall and come back?
# The original study gives the models, the tasks and the order of phases, but no hyperparameters.
model: NousResearch/Nous-Hermes-llama-2-7b
other_models: [meta-llama/Llama-2-7b-chat-hf]  # gated: accept its licence and log in first
tasks: [arc_challenge, gsm8k, hellaswag, winogrande]  # zero-shot, and GSM8K with chain of thought

phases:
  math:
    method: sft   # our choice
    data: gsm8k   # our choice
  recovery:
    method: sft          # our choice
    data: arc_challenge  # its training split; our choice
control: [recovery]      # our choice: a control run with only the recovery phase, for each base model

train:
  steps: 128            # our choice, for each phase
  save_every: 32        # our choice
  batch_size: 32        # our choice
  lr: 2.0e-5            # our choice
  max_tokens: 1024      # our choice
  chat_template: false  # our choice: the same plain prompts for both models

eval:
  chat_template: false  # our choice
  max_tokens: 512       # our choice

report:
  claims: true
