out: /srv/example/sweep
study: null
description: null
model: /srv/example/model
checkpoints: /srv/example/trainer_output
tasks:
- /srv/example/pick.jsonl
source: null
source_columns: {}
compare: []
data_dir: null
seed: 0
dry_run: false
ray_address: null
phases: {}
branch_from: null
control: []
other_models: []
train:
  data: null
  max_rows: null
  steps: 100
  save_every: 10
  batch_size: 32
  lr: null
  lora_rank: 0
  lora_alpha: null
  max_tokens: null
  chat_template: null
  save_dtype: null
  reward: null
  verl:
    sft: {}
    grpo: {}
  device: null
  processes: null
  state_minutes: 30.0
  loggers: []
eval:
  limit: null
  samples: 1
  temperature: null
  top_p: null
  top_k: null
  max_tokens: null
  stop: null
  chat_template: null
  system_prompt: null
  template_args: {}
  few_shot: null
  metric: null
  filter: null
  grader: null
  columns: {}
  per_task: {}
  engine: null
  dtype: null
  workers: null
  gpus_per_worker: null
  vllm: {}
  steps: []
  every: null
  recheck: false
  watch: false
  watch_minutes: 120.0
  stall_minutes: 30.0
  scratch_gb: 100.0
  allow_pickle: false
judge:
  model: null
  url: null
  key_variable: OPENAI_API_KEY
  gpus: null
  optional: false
reward:
  model: null
  aggregate: mean
  gpus: null
  max_tokens: null
  optional: false
report:
  margin: 0.03
  target: null
  trained_on: {}
  checkpoints: null
  max_k: 64
  max_t: 8
  include_base: false
  conventions: ours
  budget: 8
  loggers: []
sample:
  prompts: null
  k: 8
  t: null
  steps: []
  include_base: false
  select: vote
  output: null
evaluated:
  pick:
    source: /srv/example/pick.jsonl
    group: null
    protocol: ee9eb9acb26e5b2a
    problems: 4
    samples: 1
sweep:
  default_engine: null
  steps:
  - 0
  - 20
  - 40
  failed: {}
  abandoned: []
base:
  name: /srv/example/model
  revision: null
  fingerprint: 63bf357ab6d592f3
format_version: 2
versions:
  lm-eval: 0.4.13
  math-verify: 0.9.0
  peft: 0.22.0
  ray: 2.61.0
  tf-train: 0.1.0
  torch: 2.13.0+cpu
  transformers: 5.10.4
  verl: 0.9.1
