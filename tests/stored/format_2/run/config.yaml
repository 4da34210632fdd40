out: /srv/example/run
study: sft
description: null
model: /srv/example/model
checkpoints: null
tasks:
- /srv/example/sums.jsonl
- /srv/example/pick.jsonl
source: null
source_columns: {}
compare: []
data_dir: null
seed: 3
dry_run: false
ray_address: null
phases:
  sft:
    method: sft
    data: null
    max_rows: null
    steps: null
    save_every: null
    batch_size: null
    lr: null
    max_tokens: null
    chat_template: null
    save_dtype: null
    reward: null
    verl:
      sft: {}
      grpo: {}
    toward: null
    weights: null
  mix:
    method: blend
    data: null
    max_rows: null
    steps: null
    save_every: null
    batch_size: null
    lr: null
    max_tokens: null
    chat_template: null
    save_dtype: null
    reward: null
    verl:
      sft: {}
      grpo: {}
    toward: null
    weights:
    - 0.5
branch_from: null
control: []
other_models: []
train:
  data: sums.jsonl
  max_rows: null
  steps: 4
  save_every: 2
  batch_size: 2
  lr: 0.01
  lora_rank: 2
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
  samples: 2
  temperature: null
  top_p: null
  top_k: null
  max_tokens: 6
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
  model: log_prob
  aggregate: mean
  gpus: null
  max_tokens: null
  optional: false
report:
  margin: 0.05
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
base:
  name: /srv/example/model
  revision: null
  fingerprint: 63bf357ab6d592f3
origin: null
reuses_outcomes_of: null
trained:
- name: sft
  method: sft
  start: 0
  steps: 4
  parent: 0
  data:
    /srv/example/sums.jsonl: 1.0
  max_rows: null
  save_every: 2
  batch_size: 2
  lr: 0.01
  lora_rank: 2
  lora_alpha: 4
  max_tokens: 2048
  chat_template: null
  save_dtype: null
  reward: null
  seed: 3
  verl: {}
  rows: 4
  data_fingerprint: cdec705af72c64c5
  reward_fingerprint: null
  kl_reference: null
- name: mix
  method: blend
  start: 4
  steps: 1
  parent: 4
  toward: 0
  weights:
  - 0.5
overlap:
- phase: sft
  task: sums
  rows: 4
  of: 4
  problems: 4
  problem_ids:
  - '0'
  - '1'
  - '2'
  - '3'
- phase: sft
  task: pick
  rows: 0
  of: 4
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
evaluated:
  sums:
    source: /srv/example/sums.jsonl
    group: null
    protocol: e0c96fca70599c24
    problems: 4
    samples: 2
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
  - 2
  - 4
  - 5
  failed: {}
  abandoned: []
