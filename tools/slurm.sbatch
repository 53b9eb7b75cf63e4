#!/usr/bin/env bash
# Start a Ray cluster with token authentication on a Slurm allocation, and train on it:
#
#   sbatch --nodes=4 --gpus-per-node=8 --time=4:00:00 tools/slurm.sbatch grpo-qwen3-30ba3b-4n8g [KEY=VALUE...]
#
# Submit it from the activated environment, in a folder that every node shares. Submit it again to resume.
#SBATCH --job-name=nemo-rl-moe
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=B:TERM@900
set -euo pipefail

if [ $# -eq 0 ] || [ -z "${SLURM_JOB_NODELIST:-}" ]; then
  echo "usage: sbatch --nodes=N --gpus-per-node=G $0 RECIPE [KEY=VALUE...]" >&2
  exit 2
fi
gpus=${SLURM_GPUS_ON_NODE:?ask Slurm for GPUs with --gpus-per-node}
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
recipe=("$@" "cluster.num_nodes=${#nodes[@]}" "cluster.gpus_per_node=$gpus")
nemo-rl-moe check "${recipe[@]}"

# In the environment, which srun passes on: any user of a node can read a command line.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
port=${RAY_PORT:-6379}
address=${nodes[0]}:$port

daemons=()
trap 'kill "${daemons[@]}" 2>/dev/null || true' EXIT
start_ray() {
  srun --nodes=1 --ntasks=1 --nodelist="$1" ray start --block --num-gpus="$gpus" "${@:2}" &
  daemons+=($!)
}

start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false
for attempt in {1..60}; do
  ray health-check --address="$address" 2>/dev/null && break
  if [ "$attempt" -eq 60 ] || ! kill -0 "${daemons[0]}" 2>/dev/null; then
    echo "Ray's head did not start on $address." >&2
    exit 1
  fi
  sleep 2
done
for node in "${nodes[@]:1}"; do
  start_ray "$node" --address="$address"
done

# Slurm signals this shell 15 minutes before the limit. Only the driver gets it, so Ray is alive for the last save.
nemo-rl-moe train "${recipe[@]}" "cluster.address=$address" &
driver=$!
trap 'kill -TERM "$driver"' TERM
until wait "$driver"; do
  status=$?
  if ! kill -0 "$driver" 2>/dev/null; then
    exit "$status"
  fi
done
