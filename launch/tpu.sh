#!/usr/bin/env bash
# Runs noisy_sed on a Cloud TPU pod. See docs/pods.md.
#
# Usage: tpu.sh ACTION --name=TPU --zone=ZONE [OPTION...] [-- --config=FILE --workdir=gs://... [FLAG...]]
#
#   create    Create the TPU. Requires --type and --runtime.
#   install   Install Python and noisy_sed on every worker.
#   prepare   Compute features on worker 0 and upload them to --cache.
#   run       Train on every worker, and restart after an interruption. Ctrl-C writes checkpoints and stops.
#   stop      Signal the running job to write checkpoints and stop.
#   delete    Delete the TPU.
#
#   --project=ID          The Google Cloud project (default: from gcloud's configuration).
#   --type=TYPE           The accelerator type, such as v5litepod-16.
#   --runtime=VERSION     The TPU software version.
#   --create-flag=FLAG    An extra flag for gcloud's create, such as --spot. Repeatable.
#   --connect-flag=FLAG   An extra flag for gcloud's ssh and scp, such as --internal-ip. Repeatable.
#   --package=PACKAGE     A wheel, a git+https:// URL or a pip requirement (default: this checkout).
#   --extras=NAME,...     Extras to install besides tpu and gcs, such as tfds-audio. Also pass it to run --recreate.
#   --python=PYTHON       The local interpreter that builds the checkout's wheel (default: python3).
#   --cache=gs://PATH     The feature cache, which every worker downloads.
#   --data=gs://PATH      Audio files, which every worker downloads to the directory `data`.
#   --recreate            Allow run to delete and recreate a preempted TPU. Requires --type and --runtime.
#   --max-restarts=N      The maximum number of restarts (default: 10).
#   --pause=SECONDS       The delay before a restart, and between polls of the TPU's state (default: 60).
#   --dry-run             Print the commands instead of running them.

script_directory=$(dirname "$0")
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$script_directory/common.sh"

name='' zone='' project='' type='' runtime='' create_flag=() connect_flag=() package='' python=python3
cache='' data='' recreate='' max_restarts=10 pause=60
readonly UPLOAD_DIRECTORY=noisy_sed_pod/upload  # relative to the home directory of a worker
readonly MAX_STATE_POLLS=30
staging_directory='' job_count=0 job_id='' pending_step=''

run_gcloud_tpu() { run_command gcloud compute tpus tpu-vm "$@" "--zone=$zone" ${project:+"--project=$project"}; }

# run_on_workers WORKERS COMMAND...
# Without the keep-alive, ssh to a preempted worker would hang.
run_on_workers() {
  run_gcloud_tpu ssh "$name" "--worker=$1" "--command=$(quote_arguments "${@:2}")" \
    --ssh-flag=-oServerAliveInterval=30 "${connect_flag[@]}"
}

run_detach_script() { run_on_workers "$1" bash "$UPLOAD_DIRECTORY/host/detach.sh" "${@:2}"; }

# run_worker_job WORKERS ARGUMENT...
# Runs worker.sh under a new `job_id`, with which a retried connection attaches to the job instead of starting another.
run_worker_job() {
  job_id=$(date +%Y%m%d-%H%M%S)-$$-$((++job_count))
  run_detach_script "$1" start "$job_id" "${workdir:-$action}" bash upload/host/worker.sh "${@:2}"
}

create_tpu() { run_gcloud_tpu create "$name" "--accelerator-type=$type" "--version=$runtime" "${create_flag[@]}"; }
delete_tpu() { run_gcloud_tpu delete "$name" --quiet; }
stop_job() { run_detach_script all stop "$@"; }

# Stages the files that install_package uploads. It runs once, so later edits cannot affect a restarted run.
stage_package() {
  if [[ $dry_run ]]; then
    staging_directory=/tmp/noisy_sed.XXXXXX
  else
    staging_directory=$(mktemp -d "${TMPDIR:-/tmp}/noisy_sed.XXXXXX")
    trap 'rm -rf "$staging_directory"' EXIT
  fi
  local staged_upload=$staging_directory/upload staged_source=$staging_directory/source
  run_command mkdir "$staged_upload" "$staged_source"
  run_command cp -R "$script_directory/common.sh" "$script_directory/host" "$staged_upload"
  if [[ -z $package ]]; then
    # Build from a copy, because setuptools would include stale files from the checkout's build/ directory.
    run_command cp -R "$script_directory"/../{pyproject.toml,setup.py,README.md,noisy_sed,configs} "$staged_source"
    # The wheel is pure Python, so any Python version can build it.
    run_command "$python" -m pip wheel --quiet --no-deps "--wheel-dir=$staged_upload" --ignore-requires-python \
      "$staged_source"
  elif [[ $package == *.whl && $package != *://* ]]; then
    [[ -f $package ]] || exit_with_error "Wheel $package does not exist."
    run_command cp "$package" "$staged_upload"
    package=''
  fi
}

install_package() {
  local parent_directory=${UPLOAD_DIRECTORY%/*}
  run_on_workers all bash -c "rm -rf $UPLOAD_DIRECTORY && mkdir -p $parent_directory" &&
    run_gcloud_tpu scp --recurse "$staging_directory/upload" "$name:$parent_directory/" --worker=all \
      "${connect_flag[@]}" &&
    run_worker_job all install ${package:+"--package=$package"} ${extras:+"--extras=$extras"}
}

# Prints nothing if the TPU does not exist. Unlike `describe`, `list` distinguishes that from a failed request.
get_tpu_state() {
  run_gcloud_tpu list '--format=value(name.basename(),state)' | awk -v name="$name" '$1 == name { print $2 }'
}

# Polls until the TPU leaves a transient state such as REPAIRING, and prints the last state.
wait_for_stable_state() {
  local state poll_count
  for ((poll_count = 0; poll_count < MAX_STATE_POLLS; poll_count++)); do
    state=$(get_tpu_state) || return
    case $state in '' | READY | PREEMPTED | TERMINATED | STOPPED) break ;; esac
    log_message "$name is $state. Polling again in $pause s."
    sleep "$pause"
  done
  echo "$state"
}

# `pending_step` is the next step of an incomplete recreation. If it is empty, a missing TPU was deleted externally,
# and is not recreated.
ensure_tpu_ready() {
  local state
  state=$(wait_for_stable_state) || return
  case $state in
    READY) [[ $pending_step != create ]] || pending_step=install ;;
    PREEMPTED | TERMINATED)
      [[ $recreate ]] || exit_with_error "$name is $state. Rerun with --recreate to replace it and resume."
      pending_step=create
      delete_tpu || return
      ;;
    '') [[ $pending_step == create ]] || exit_with_error "TPU $name does not exist in $zone." ;;
    *) exit_with_error "$name is $state, expected READY." ;;
  esac
  if [[ $pending_step == create ]]; then
    create_tpu || return
    pending_step=install
  fi
  if [[ $pending_step ]]; then
    install_package || return
    pending_step=''
  fi
}

# Downloading is a separate job, so that no worker times out in JAX's initialisation while another is downloading.
run_training() {
  stop_job "$workdir" || return
  if ((${#sync_args[@]})); then run_worker_job all fetch "${sync_args[@]}" || return; fi
  run_worker_job all run "${job_args[@]}"
}

# Queries all workers: gcloud reports only one exit status, and a worker that lost its peer may exit with 1 or 134.
is_permanent_failure() {
  local exit_statuses
  [[ $(get_tpu_state) == READY ]] && exit_statuses=$(run_detach_script all status "$job_id") || return
  has_exit_status() { grep -Eqx "status ($1)" <<<"$exit_statuses"; }
  has_exit_status '2|130' || { has_exit_status 1 && ! has_exit_status '137|143'; }
}

run_with_restarts() {
  local restart_count exit_status
  [[ -z $recreate ]] || stage_package
  if [[ $dry_run ]]; then
    run_training
    if [[ $recreate ]]; then
      echo "# After a preemption, the following commands run before the ssh commands above:"
      delete_tpu && create_tpu && install_package
    fi
    return
  fi
  trap 'log_message "Stopping the workers."; stop_job "$workdir"; exit 130' INT
  for ((restart_count = 0; ; restart_count++)); do
    job_id=''
    if ensure_tpu_ready && run_training; then return; else exit_status=$?; fi
    case $exit_status in
      2 | 130) exit "$exit_status" ;;
      127) exit_with_error "A command is missing on the workers (exit status 127). Run the install action first." ;;
    esac
    if [[ $job_id ]]; then
      ! is_permanent_failure || exit_with_error "The job was stopped, or failed with a non-retryable error."
    elif ((restart_count == 0)) && [[ -z $pending_step ]]; then
      exit_with_error "Cannot connect to $name."
    fi
    ((restart_count < max_restarts)) ||
      exit_with_error "Reached --max-restarts=$max_restarts. Rerun the same command to resume."
    log_message "Interrupted with status $exit_status. Restart $((restart_count + 1)) of $max_restarts in $pause s."
    sleep "$pause"
  done
}

parse_arguments 'create install prepare run stop delete' 'name= zone= project= type= runtime= create-flag+ '\
'connect-flag+ package= extras= python= cache= data= recreate max-restarts= pause=' "$@"
require_options name zone
require_integers max_restarts pause
case $package in
  '') check_extras "$script_directory/.." ;;
  git+* | http://* | https://* | *.whl) check_extras "$package" ;;
  *) [[ -z $extras ]] || exit_with_usage_error "Put the extras in the requirement --package, as in NAME[tpu,gcs,tfds-audio]." ;;
esac
[[ $action != create && -z $recreate ]] || require_options type runtime
[[ $action != prepare && $action != run ]] || build_worker_args
require_executable gcloud
case $action in
  create) create_tpu ;;
  install) stage_package; install_package ;;
  prepare) run_worker_job 0 prepare "${sync_args[@]}" "${job_args[@]}" ;;
  run) run_with_restarts ;;
  stop) stop_job ;;
  delete) delete_tpu ;;
esac
