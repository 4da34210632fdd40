#!/usr/bin/env bash
# One node, on all of its GPUs or on those in CUDA_VISIBLE_DEVICES:
#   launch/node.sh run study=three_phase out=runs/three_phase
# With no tf-train on PATH, it installs one into the checkout.
set -euo pipefail
if command -v tf-train >/dev/null; then
  exec tf-train "$@"
fi
exec python3 "$(dirname "$0")/quickstart.py" "$@"
