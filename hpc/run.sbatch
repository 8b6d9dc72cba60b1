#!/usr/bin/env bash
# Runs a command with a Ray cluster on the job's nodes. Submit it from the project's folder:
#   sbatch --nodes=2 --gpus-per-node=8 hpc/run.sbatch                 # dvc repro
#   sbatch hpc/run.sbatch dvc repro train@v3                          # training alone
#   sbatch hpc/run.sbatch dvc repro evaluate@v3                       # evaluation alone
#SBATCH --job-name=etude
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
set -euo pipefail
# shellcheck source=hpc/ray.sh
source hpc/ray.sh

(($#)) || set -- dvc repro
start_ray --include-dashboard=false

# When this file appears, a stage saves and stops.
export ETUDE_STOP_FILE=$PWD/runs/_work/stop-$SLURM_JOB_ID
mkdir -p runs/_work
rm -f "$ETUDE_STOP_FILE"
# USR1 warns of the time limit, or of pre-emption. After TERM it is for SLURM to requeue the job.
trap 'is_warned=1; touch "$ETUDE_STOP_FILE"' USR1
trap 'is_ended=1; touch "$ETUDE_STOP_FILE"' TERM

# SLURM sends TERM to every process, and the stage must live to save.
(trap '' TERM && exec "$@") &
command=$! status=0
while kill -0 "$command" 2> /dev/null; do wait "$command" || true; done
wait "$command" || status=$?
rm -f "$ETUDE_STOP_FILE"
if ((status)) && [ -n "${is_warned:-}" ] && [ -z "${is_ended:-}" ]; then
  echo "Saved. The job goes back into the queue."
  requeues=1
fi
exit "$status"
