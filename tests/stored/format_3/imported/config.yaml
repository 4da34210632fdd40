imported:
  contents:
    /srv/example/scores.csv: {}
  notes:
    /srv/example/scores.csv: []
  groups: {}
  files: {}
  retiring: null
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
