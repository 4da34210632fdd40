#!/usr/bin/env bash
# A Ray cluster that is already running. Run this on one of its nodes:
#   RAY_ADDRESS=HEAD_IP:6379 launch/cluster.sh run study=three_phase out=/shared/runs/three_phase
# Every node needs this release of tf-train, and must see out= and the model (HF_HOME) at the same paths.
# tf-train checks that before it starts.
set -euo pipefail
exec "$(dirname "$0")/node.sh" "$@" "ray_address=${RAY_ADDRESS:-auto}"
