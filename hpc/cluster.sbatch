#!/usr/bin/env bash
# Keeps a Ray cluster up for `ray job submit`, until the job ends. Submit it from the project's folder:
#   sbatch --nodes=2 --gpus-per-node=8 --time=8:00:00 hpc/cluster.sbatch
#SBATCH --job-name=etude-cluster
#SBATCH --exclusive
set -euo pipefail
# shellcheck source=hpc/ray.sh
source hpc/ray.sh

port=${ETUDE_RAY_DASHBOARD_PORT:-8265}
start_ray --dashboard-host=127.0.0.1 --dashboard-port="$port"

access=$PWD/runs/_work/cluster.env
mkdir -p runs/_work
rm -f "$access"
(umask 077 && cat > "$access.partial") << END
export RAY_API_SERVER_ADDRESS=http://127.0.0.1:$port RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$RAY_AUTH_TOKEN
END
mv "$access.partial" "$access"
cat << END
From another machine, first: ssh -N -L $port:127.0.0.1:$port $SLURMD_NODENAME &
  source ${access@Q}
  ray job submit -- env -C ${PWD@Q} dvc repro
End it with: scancel $SLURM_JOB_ID
END
trap 'rm -f "$access"; exit 0' TERM
wait "${steps[0]}"
