#!/usr/bin/env bash
# A Slurm job that goes on after pre-emption, and requeues itself at its time limit. With tf-train on PATH:
#   sbatch launch/slurm.sh run study=three_phase out=/shared/runs/three_phase
#   sbatch --nodes=2 --time=24:00:00 --partition=gpu launch/slurm.sh run ...
# The working folder, out= and HF_HOME must be on storage that all nodes share.
#
#SBATCH --job-name=tf-train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning must leave time for one training step and one save.
#SBATCH --signal=B:USR1@900
set -euo pipefail

warned=false
child=
# shellcheck disable=SC2317  # called by the traps
pass_on() {
  if [[ -n $child ]]; then
    kill "-$1" "$child" 2>/dev/null || true
  else # Ray is still starting, and there is nothing to save
    if $warned; then scontrol requeue "$SLURM_JOB_ID"; fi
    exit 1
  fi
}
trap 'warned=true; pass_on USR1' USR1
trap 'pass_on TERM' TERM

arguments=("$@")
if ((${SLURM_JOB_NUM_NODES:-1} > 1)); then
  # A number, because Ray's own resolver does not know every name that the system's does.
  read -r head _ < <(getent ahostsv4 "$(hostname)")
  address="$head:$((20000 + SLURM_JOB_ID % 10000))"
  RAY_AUTH_TOKEN="$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')"
  export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1
  # shellcheck disable=SC2016  # each node expands these itself
  srun --ntasks="$SLURM_JOB_NUM_NODES" --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -ec '
    # Ray asks cloud metadata addresses who hosts it unless HOME holds this file. Workers get the real HOME back.
    export PYTHONUSERBASE="${PYTHONUSERBASE:-$HOME/.local}" HOME="$(mktemp -d)"
    echo "max_workers: 0" >"$HOME/ray_bootstrap_config.yaml"
    options=(--block --num-cpus="$SLURM_CPUS_PER_TASK" --min-worker-port=0 --max-worker-port=0)
    if ((SLURM_NODEID == 0)); then
      exec ray start --head --port="${1#*:}" --include-dashboard=false "${options[@]}"
    fi
    until (: <>"/dev/tcp/${1%:*}/${1#*:}") 2>/dev/null; do sleep 2; done
    exec ray start --address="$1" "${options[@]}"' _ "$address" &
  deadline=$((SECONDS + 600))
  until (($(timeout 60 ray status --address="$address" 2>/dev/null | grep -c ' node_') >= SLURM_JOB_NUM_NODES)); do
    if ((SECONDS > deadline)); then
      echo "error: Ray did not start on all $SLURM_JOB_NUM_NODES nodes within ten minutes." >&2
      exit 1
    fi
    sleep 5
  done
  arguments+=("ray_address=$address")
fi

tf-train "${arguments[@]}" &
child=$!
# A signal ends `wait` early, so wait again until the command has really gone.
while kill -0 "$child" 2>/dev/null; do wait "$child" || true; done
status=0
wait "$child" || status=$?

# 75 says that it stopped with its work saved. Above 128, the time limit came before the step's end.
if ((status == 75)) || { $warned && ((status > 128)); }; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
