#!/usr/bin/env bash
# Starts Ray on the allocation, runs one job, and ends. From the repository's root, with rloom's environment active:
#   sbatch cluster/slurm.sbatch [COMMAND ...]
#
#SBATCH --job-name=rloom
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
# The warning goes to this shell alone (B:), as it would kill Ray. It comes earlier than the job's time to stop,
# RAY_JOB_STOP_WAIT_TIME_S in configs/runtime-env.yaml.
#SBATCH --signal=B:USR1@360
set -euo pipefail

if (($# == 0)); then
    set -- python -m jobs.rloo --config configs/tldr-1b.yaml --output_dir "/shared/runs/tldr-$SLURM_JOB_ID"
fi

fail() {
    echo "Error: $1" >&2
    exit 2
}

command -v ray >/dev/null || fail "There is no ray on PATH. Activate rloom's environment before sbatch."
[[ -f configs/runtime-env.yaml ]] || fail "$PWD has no configs/runtime-env.yaml. Run sbatch in rloom's checkout."

# Slurm runs this script on one of the nodes. With the head here, the dashboard can stay on loopback.
head=$SLURMD_NODENAME
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=${RLOOM_RAY_PORT:-6379}
patience=${RLOOM_START_TIMEOUT:-300}
job=slurm-$SLURM_JOB_ID
unset RAY_ADDRESS
export RAY_API_SERVER_ADDRESS=http://127.0.0.1:8265

# The environment reaches nodes that share no home, and unlike an argument it does not show in `ps`.
RAY_AUTH_TOKEN=$(ray get-auth-token --generate)
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

# NCCL pins memory for RDMA. Slurm hands on the login node's limit, which is often small, and srun hands on this one.
ulimit -S -l hard

declare -A steps=() # the pid of each node's srun
client=

start_ray() {
    # Another user may own /tmp/ray.
    srun --nodes=1 --ntasks=1 --nodelist="$1" --cpu-bind=none --export=ALL \
        ray start --block --temp-dir="/tmp/ray-$SLURM_JOB_ID" "${@:2}" &
    steps[$1]=$!
}

wait_for_nodes() {
    local deadline=$((SECONDS + patience)) alive node
    while true; do
        # This fails until the head is up.
        alive=$(ray list nodes --filter state=ALIVE --limit 10000 --format json 2>/dev/null |
            grep -o '"node_id"' | wc -l) || true
        ((alive < ${#steps[@]})) || return 0
        for node in "${!steps[@]}"; do
            kill -0 "${steps[$node]}" 2>/dev/null || fail "Ray did not start on $node. Its output is above."
        done
        ((SECONDS < deadline)) ||
            fail "$((alive)) of ${#steps[@]} nodes joined Ray in $patience s. Check that they reach $head, or raise RLOOM_START_TIMEOUT."
        sleep 1
    done
}

stop_job() {
    trap '' USR1 TERM
    if [[ -n $client ]]; then
        # This returns when the job has ended, and Ray stays up until then.
        ray job stop "$job" || true
    fi
    # Ray's client reports a stopped job as a success, which would release jobs that wait with `afterok`.
    exit 143
}

trap stop_job USR1 TERM
trap 'kill "${steps[@]}" $client 2>/dev/null || true' EXIT

start_ray "$head" --head --port="$port" --disable-usage-stats
wait_for_nodes
for node in $nodes; do
    [[ $node == "$head" ]] || start_ray "$node" --address="$head:$port"
done
# rloom sizes its roles by the GPUs that it finds, so a late node would stay idle.
wait_for_nodes

# In the background, because bash runs no trap while it waits for a command in the foreground.
ray job submit --submission-id="$job" --runtime-env=configs/runtime-env.yaml -- "$@" &
client=$!
wait "$client"
