model: null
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
imported:
  contents:
    /srv/example/results.csv:
      0 quiz: 4d6ecae6818bf461
      50 quiz: efe15ea625e6c545
      100 quiz: 6aeacaea328a4ba2
    /srv/example/lm_eval_output: {}
  notes:
    /srv/example/results.csv: []
    /srv/example/lm_eval_output: []
  groups: {}
report:
  margin: 0.03
  target: quiz
  trained_on: {}
  checkpoints: null
  max_k: 64
  max_t: 8
  include_base: false
  conventions: ours
  budget: 8
  loggers: []
