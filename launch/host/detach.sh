#!/usr/bin/env bash
# Runs one job at a time on a TPU worker, detached from the ssh connection of tpu.sh.
#
# Usage: detach.sh start ID OWNER COMMAND...   Start job ID unless it exists, then stream its log until it exits.
#        detach.sh status ID                   Print the exit status of job ID.
#        detach.sh stop [OWNER]                Stop the running job. With OWNER, only if the job belongs to OWNER.

script_path=$(realpath "$0")
# shellcheck source-path=SCRIPTDIR source=../common.sh
source "${script_path%/*}/../common.sh"
job_directory=jobs/$2
readonly STOP_TIMEOUT_S=120

# A job without a status file was killed, or interrupted by a reboot.
get_exit_status() { cat "$job_directory/status" 2>/dev/null || echo 137; }

exit_with_busy_error() {
  exit_with_usage_error "This worker is busy with $(<jobs/current/owner). Wait for that job, or run tpu.sh stop."
}

# gcloud retries the command after a dropped connection. An existing job directory prevents a second start.
start_job() {
  if [[ ! -d $job_directory ]]; then
    exec 9>jobs/lock
    flock -n 9 || exit_with_busy_error
    mkdir "$job_directory"
    printf %s "$3" >"$job_directory/owner"
    ln -sfn "$2" jobs/current
    exec 8>"$job_directory/lock" 7>"$job_directory/log"
    flock 8
    setsid bash "$script_path" supervise "$2" "${@:4}" >&7 2>&7 </dev/null &
    exec 7>&- 8>&- 9>&-
  fi
  flock "$job_directory/lock" true >/dev/null 2>&1 &
  tail -n +1 -f -s 0.05 "--pid=$!" "$job_directory/log"
  exit "$(get_exit_status)"
}

supervise_job() {
  local exit_status=0
  setsid "${@:3}" &
  echo $! >"$job_directory/pid"
  wait $! || exit_status=$?
  # Status 130 tells tpu.sh that the stop was requested, so it must not restart the job.
  [[ $exit_status == 0 || ! -e $job_directory/stopped ]] || exit_status=130
  echo "$exit_status" >"$job_directory/status"
}

stop_job() {
  local signal
  ! flock -n jobs/lock true || return 0
  [[ -z $2 || $2 == "$(<jobs/current/owner)" ]] || exit_with_busy_error
  touch jobs/current/stopped
  for signal in TERM KILL; do
    kill "-$signal" -- "-$(<jobs/current/pid)" || true
    ! flock -w "$STOP_TIMEOUT_S" jobs/lock true || return 0
  done
  exit_with_error "The job is still running $STOP_TIMEOUT_S s after SIGKILL."
}

case $1 in
  start | supervise | stop | status) cd "${script_path%/*}/../.." && mkdir -p jobs ;;
  *) print_usage; exit ;;
esac
if [[ $1 == status ]]; then echo "status $(get_exit_status)"; else "$1_job" "$@"; fi
