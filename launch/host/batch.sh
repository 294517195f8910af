#!/usr/bin/env bash
# The batch script of slurm.sh. Slurm runs a spooled copy, so it cannot source common.sh.

if [[ $# -lt 2 ]]; then
  echo "Usage: batch.sh MAX_RESTARTS COMMAND..."
  [[ $1 == --help ]]
  exit
fi
max_restarts=$1
shift

job_id=$SLURM_JOB_ID
if [[ $SLURM_ARRAY_TASK_ID ]]; then
  # In one task, SLURM_JOB_ID equals the array's ID, which would requeue every task.
  job_id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  set -- "$@" "--trial=$SLURM_ARRAY_TASK_ID"
fi
# In some Slurm versions, srun does not inherit --cpus-per-task.
[[ -z $SLURM_CPUS_PER_TASK ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# The SIGTERM before the time limit reaches only srun's tasks. A SIGTERM to this shell comes from scancel or a
# preemption, after which Slurm decides whether to requeue.
received_sigterm=''
trap 'received_sigterm=1' TERM
PYTHONUNBUFFERED=1 srun "$@"
exit_status=$?

if [[ $exit_status == 143 && -z $received_sigterm ]]; then
  if ((${SLURM_RESTART_COUNT:-0} < max_restarts)); then
    scontrol requeue "$job_id"
  else
    echo "Reached --max-restarts=$max_restarts. Resubmit the same command to resume." >&2
  fi
fi
exit "$exit_status"
