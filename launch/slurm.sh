#!/usr/bin/env bash
# Submits noisy_sed to Slurm and prints the job ID. Run it in a directory that all nodes mount. See docs/pods.md.
#
# Usage: slurm.sh ACTION [OPTION...] [-- --config=FILE --workdir=DIRECTORY [FLAG...]]
#
#   install   Install this checkout, as editable, in the environment of --python. It submits no job.
#   prepare   Compute features, in one task without a GPU.
#   run       Train, with one process on a single node, or one process per GPU on several nodes.
#
#   --nodes=N            Nodes per job (default: 1).
#   --gpus=N             GPUs per node (default: 1). With 0, each node runs one process on its CPUs.
#   --array              Submit a job array, with one trial per task.
#   --python=PYTHON      The interpreter in which noisy_sed is installed (default: python3).
#   --extras=NAME,...    The extras to install, such as cuda,tfds-audio.
#   --grace=SECONDS      The time from SIGTERM to the time limit, to write checkpoints (default: 300).
#   --max-restarts=N     The maximum number of requeues at the time limit (default: 10).
#   --sbatch-flag=FLAG   An extra flag for sbatch, such as --time=4:00:00. Repeatable.
#   --dry-run            Print the command instead of running it.

script_directory=$(dirname "$0")
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$script_directory/common.sh"
nodes=1 gpus=1 array='' python=python3 grace=300 max_restarts=10 sbatch_flag=()

parse_arguments 'install prepare run' 'nodes= gpus= array python= extras= grace= max-restarts= sbatch-flag+' "$@"
require_integers nodes gpus grace max_restarts
((nodes > 0)) || exit_with_usage_error "--nodes must be at least 1, got $nodes."
if [[ $action == install ]]; then
  check_extras "$script_directory/.."
  require_executable "$python"
  run_command "$python" -m pip install --editable "$(cd -P "$script_directory/.." && pwd)${extras:+[$extras]}"
  exit
fi
[[ -z $extras ]] || exit_with_usage_error "--extras applies only to install. Run that action first."
parse_forwarded_args
require_executable sbatch
require_executable "$python"

main_command=("$python" -m noisy_sed.main)
config_args=("--config=$config" "${config_flags[@]}")
resource_flags=() tasks_per_node=1
if [[ $action == prepare ]]; then
  nodes=1 gpus=0 array=''
  command=(env JAX_PLATFORMS=cpu "${main_command[@]}" prepare "${config_args[@]}")
else
  command=("${main_command[@]}" "${config_args[@]}" "--workdir=$workdir" ${trial:+"--trial=$trial"})
fi
if ((nodes > 1)); then
  tasks_per_node=$((gpus ? gpus : 1))
  command+=(--distributed)
fi
# JAX selects a GPU by the task's local rank, so all must be visible to each task. --gpus-per-task would hide them.
((gpus == 0)) || resource_flags+=("--gpus-per-node=$gpus")
if [[ $array ]]; then
  [[ -z $trial ]] || exit_with_usage_error "--array and --trial are mutually exclusive."
  trial_count=$("${main_command[@]}" trials "${config_args[@]}" | wc -l) ||
    exit_with_error "Cannot list the trials of $config."
  ((trial_count > 0)) || exit_with_error "$config has no trials."
  resource_flags+=("--array=0-$((trial_count - 1))")
fi

run_command sbatch --parsable --job-name=noisy_sed "--nodes=$nodes" "--ntasks-per-node=$tasks_per_node" \
  "${resource_flags[@]}" --requeue "--signal=TERM@$grace" --open-mode=append "${sbatch_flag[@]}" \
  "$script_directory/host/batch.sh" "$max_restarts" "${command[@]}"
