# shellcheck shell=bash
# Starts a Ray cluster on a SLURM job's nodes, and ends it with the job's script, which sources this.

steps=()

# Every node runs this, as `ray_node SCRATCH ARGUMENTS...`, until its step ends.
ray_node() {
  local scratch=$1 entry
  shift
  mkdir -p "$scratch/home" "$HOME/.cache"
  chmod 700 "$scratch"
  # Ray asks three clouds' metadata addresses where it is, unless its home has this file.
  echo 'provider: {type: local}' > "$scratch/home/ray_bootstrap_config.yaml"
  for entry in "$HOME"/* "$HOME"/.[!.]*; do
    [ ! -e "$entry" ] || [ -e "$scratch/home/${entry##*/}" ] || ln -s "$entry" "$scratch/home/"
  done
  HOME=$scratch/home ray start --block --num-cpus="$SLURM_CPUS_ON_NODE" "$@" &
  local ray=$! logs=runs/_work/logs/ray-$SLURM_JOB_ID-$SLURMD_NODENAME
  trap 'kill "$ray" 2> /dev/null' TERM
  while kill -0 "$ray" 2> /dev/null; do wait "$ray"; done
  # Without a shared disk only the first node has the project.
  if [ -f params.yaml ] && mkdir -p "$logs"; then
    cp "$scratch"/ray/session_latest/logs/{gcs_server,raylet}.* "$logs" 2> /dev/null
  fi
  rm -rf "$scratch"
}

on_node() {
  local node=$1
  shift
  srun --nodes=1 --ntasks=1 --nodelist="$node" --cpus-per-task="$SLURM_CPUS_ON_NODE" --overlap \
    --export=ALL --job-name=ray bash -c "$(declare -f ray_node); ray_node \"\$@\"" ray "$@" &
  steps+=("$!")
}

await_nodes() {
  local wanted=$1 step count='import ray
ray.init(logging_level="error", log_to_driver=False)
print(sum(node["Alive"] for node in ray.nodes()))'
  local give_up_at=$((SECONDS + ${ETUDE_RAY_SECONDS:-600}))
  until [ "$(timeout 60 python -c "$count" 2> /dev/null)" = "$wanted" ]; do
    for step in "${steps[@]}"; do
      kill -0 "$step" 2> /dev/null || { echo "Ray stopped while it was starting." >&2; return 1; }
    done
    ((SECONDS < give_up_at)) || { echo "Ray did not get $wanted nodes in time." >&2; return 1; }
    sleep 1
  done
}

# Its arguments are for the head.
start_ray() {
  local nodes node port=${ETUDE_RAY_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
  # Short, since Ray puts sockets under it.
  local scratch=/tmp/etude-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
  command -v ray > /dev/null || { echo "Activate an environment with Etude's ray extra." >&2; return 1; }
  mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
  if ((${#nodes[@]} == 1)); then
    export ETUDE_HOST=127.0.0.1 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
  elif [ -z "${ETUDE_HOST:-}" ]; then
    ETUDE_HOST=$(getent ahostsv4 "${nodes[0]}" | awk '$1 !~ /^127\./ { print $1; exit }' || true)
    export ETUDE_HOST=${ETUDE_HOST:-$(hostname -I | awk '{ print $1 }')}
  fi
  # Whoever reaches Ray could run code as this user, so it demands a token.
  RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(python -c 'import secrets; print(secrets.token_hex(32))')}
  export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0
  # All of a node's processes get TERM at once, so none is left to drain it.
  export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0
  export RAY_ADDRESS=$ETUDE_HOST:$port
  trap stop_ray EXIT
  on_node "${nodes[0]}" "$scratch" --head --node-ip-address="$ETUDE_HOST" --port="$port" \
    --temp-dir="$scratch/ray" "$@"
  await_nodes 1
  for node in "${nodes[@]:1}"; do
    on_node "$node" "$scratch" --address="$RAY_ADDRESS"
  done
  ((${#nodes[@]} == 1)) || await_nodes "${#nodes[@]}"
  echo "Ray is up on ${#nodes[@]} nodes, at $RAY_ADDRESS."
}

# By their steps, never with `ray stop`, which would end other jobs' clusters on the same nodes.
stop_ray() {
  local status=$? step log=runs/_work/logs/slurm-$SLURM_JOB_ID.out output
  set +e
  for step in $(squeue --steps --jobs="$SLURM_JOB_ID" --noheader --format='%i %j' |
    awk '$2 == "ray" { print $1 }'); do
    scancel --signal=TERM "$step"
  done
  wait "${steps[@]}"
  output=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *StdOut=//p')
  [ ! -f "$output" ] || { mkdir -p "${log%/*}" && cp "$output" "$log"; }
  etude persist
  [ -z "${requeues:-}" ] || scontrol requeue "$SLURM_JOB_ID"
  exit "$status"
}
