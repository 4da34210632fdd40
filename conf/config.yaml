# Every key, its type and its default are in tf_train/config/schema.py; `tf-train run --help` lists them.
defaults:
  - schema
  - _self_
  - study: null
