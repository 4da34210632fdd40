"""`tf-train doctor`: the quick checks, then a tiny model through the real commands."""

# The user's keys that reach those commands: `train.*` goes to the trainers, and `eval.*` to the sweeps.
PASSED_ON = (
    "ray_address",
    "train.device",
    "train.processes",
    "train.rollout",
    "eval.engine",
    "eval.workers",
    "eval.gpus_per_worker",
    "eval.dtype",
)
