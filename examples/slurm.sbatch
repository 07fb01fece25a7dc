#!/bin/bash
# One Ray node on each Slurm node, and kleash on the first. Activate kleash's environment, then:
#   sbatch examples/slurm.sbatch train run.yaml out=runs/big rollout.workers=auto
#   sbatch examples/slurm.sbatch resume runs/big
#SBATCH --job-name=kleash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=4:00:00
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
on=(srun --overlap --nodes=1 --ntasks=1 --nodelist)
address=$("${on[@]}" "${nodes[0]}" hostname --ip-address | cut -d ' ' -f 1)

# Whoever has the token can run code on the nodes, so each job has its own.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_free_objects_period_milliseconds=0
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
# Without this file, Ray's head probes the clouds' metadata addresses.
test -e ~/ray_bootstrap_config.yaml || echo '{}' > ~/ray_bootstrap_config.yaml

wait_for_nodes() {
    for _ in $(seq 60); do
        status=$("${on[@]}" "${nodes[0]}" ray status --address="$address:6379" 2> /dev/null) || true
        [ "$(grep -c '^ 1 node_' <<< "$status")" -ge "$1" ] && return
        sleep 3
    done
    echo "Ray did not start on $1 nodes." >&2
    exit 1
}

start=(ray start --block --num-cpus="$SLURM_CPUS_ON_NODE")
"${on[@]}" "${nodes[0]}" "${start[@]}" --head --node-ip-address="$address" --port=6379 --include-dashboard=false &
wait_for_nodes 1
for node in "${nodes[@]:1}"; do
    "${on[@]}" "$node" "${start[@]}" --address="$address:6379" &
done
wait_for_nodes "${#nodes[@]}"  # kleash sizes the run for those that it finds

# Slurm ends Ray when this script ends. After the time limit, `resume` goes on from the newest checkpoint.
"${on[@]}" "${nodes[0]}" kleash "$@" cluster.address="$address:6379"
