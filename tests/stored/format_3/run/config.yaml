out: /srv/example/run
study: sft
description: null
model: /srv/example/model
checkpoints: null
tasks:
- /srv/example/sums.jsonl
- holdout
- drift
source: null
source_columns: {}
source_threshold: null
compare: []
data_dir: null
seed: 3
dry_run: false
ray_address: null
phases:
  sft:
    method: sft
    data: null
    columns: {}
    drop_overlap: null
    replay: null
    replay_prompts: null
    replay_tokens: null
    max_rows: null
    steps: null
    epochs: null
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
    columns: {}
    drop_overlap: null
    replay: null
    replay_prompts: null
    replay_tokens: null
    max_rows: null
    steps: null
    epochs: null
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
variants:
  low_lr:
    train.lr: 0.001
    phases.mix: null
seeds: []
train:
  data: /srv/example/chats.jsonl
  columns: {}
  drop_overlap: false
  holdout: 5
  replay: 0.0
  replay_prompts: null
  replay_tokens: 256
  max_rows: null
  steps: 4
  epochs: null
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
  rollout: null
  processes: null
  side_by_side: null
  state_minutes: 30.0
  loggers: []
guard:
  tasks: []
eval:
  limit: null
  samples: 1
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
  likelihood: false
  kl: false
  until_decided: false
  per_task:
    drift:
      limit: 6
  run_code: false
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
  names: {}
  tasks: []
  claims: false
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
export:
  to: null
  step: null
  run: null
  dtype: null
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
    /srv/example/chats.jsonl: 1.0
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
  columns: {}
  drop_overlap: false
  holdout: 5
  replay: 0.0
  replay_tokens: null
  replay_prompts: null
  replay_fingerprint: null
  holdout_tasks:
  - holdout
  dropped_rows: []
  rows: 21
  data_fingerprint: 0beb3453e031a285
  reward_fingerprint: null
  kl_reference: null
  toward: null
  weights: null
- name: mix
  method: blend
  start: 4
  steps: 1
  parent: 4
  data: {}
  max_rows: null
  save_every: null
  batch_size: null
  lr: null
  lora_rank: null
  lora_alpha: null
  max_tokens: null
  chat_template: null
  save_dtype: null
  reward: null
  seed: null
  verl: {}
  columns: {}
  drop_overlap: false
  holdout: null
  replay: 0.0
  replay_tokens: null
  replay_prompts: null
  replay_fingerprint: null
  holdout_tasks: []
  dropped_rows: []
  rows: null
  data_fingerprint: null
  reward_fingerprint: null
  kl_reference: null
  toward: 0
  weights:
  - 0.5
overlap:
- phase: sft
  task: sums
  rows: 12
  of: 21
  problems: 12
  problem_ids:
  - '4'
  - '5'
  - '6'
  - '7'
  - '8'
  - '10'
  - '11'
  - '14'
  - '15'
  - '16'
- phase: sft
  task: holdout
  rows: 1
  of: 21
  problems: 1
  problem_ids:
  - '1'
- phase: sft
  task: drift
  rows: 0
  of: 21
evaluated:
  sums:
    source: /srv/example/sums.jsonl
    protocol: ba42fc8db9974681
    problems: 20
    samples: 1
    group: null
    group_size: null
    stores: {}
    scored: null
  holdout:
    source: holdout
    protocol: ba42fc8db9974681
    problems: 5
    samples: 1
    group: null
    group_size: null
    stores:
      outcomes: ba42fc8db9974681
      likelihoods: ce35c8661a6244b9
    scored: null
  drift:
    source: drift
    protocol: ba42fc8db9974681
    problems: 6
    samples: 1
    group: null
    group_size: null
    stores:
      drift/responses: ba42fc8db9974681
      drift/base_samples: 4522598753bcd9b4
      drift/likelihoods: 4522598753bcd9b4
    scored: null
sweep:
  default_engine: transformers
  default_dtype: float32
  steps:
  - 0
  - 2
  - 4
  - 5
  failed: {}
  abandoned: []
  commits: {}
  doubts: {}
  remarks: []
  overridden_bases: []
versions:
  lm-eval: 0.4.13
  math-verify: 0.9.0
  peft: 0.22.0
  ray: 2.61.0
  tf-train: 0.1.0
  torch: 2.13.0+cpu
  transformers: 5.10.4
  verl: 0.9.1
format_version: 3
