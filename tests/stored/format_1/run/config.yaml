format_version: 1
out: /srv/example/run
study: sft
model: /srv/example/model
tasks:
- /srv/example/sums.jsonl
- /srv/example/pick.jsonl
data_dir: null
seed: 0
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
  top_p: 0.9
  max_tokens: 6
  chat_template: null
  engine: null
  dtype: null
  workers: null
  gpus_per_worker: null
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
  seed: 0
  verl: {}
  rows: 4
  data_fingerprint: cdec705af72c64c5
  reward_fingerprint: null
  kl_reference: null
overlap:
- phase: sft
  task: sums
  rows: 4
  of: 4
- phase: sft
  task: pick
  rows: 0
  of: 4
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
    protocol: 22ea40ca9bb7a8ae
    problems: 4
    samples: 2
  pick:
    source: /srv/example/pick.jsonl
    protocol: ee9eb9acb26e5b2a
    problems: 4
    samples: 1
