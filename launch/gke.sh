#!/usr/bin/env bash
# Runs noisy_sed on the TPUs of an existing GKE cluster, through Cluster Toolkit's gcluster. See docs/pods.md.
#
# Usage: gke.sh ACTION --name=WORKLOAD --cluster=CLUSTER [OPTION...] [-- --config=FILE --workdir=gs://... [FLAG...]]
#
#   prepare   Submit a workload that computes features on one host and uploads them to --cache.
#   run       Submit a workload that trains on every host.
#   delete    Cancel the workload.
#
#   --type=TYPE            The TPU type, such as v6e-16, or a machine type. Required by prepare and run.
#   --image=IMAGE          An image built from launch/Dockerfile. Required by prepare and run.
#   --zone=ZONE            The cluster's zone or region (default: from `gcluster job config`).
#   --project=ID           The Google Cloud project (default: from `gcluster job config`).
#   --cache=gs://PATH      The feature cache, which every host downloads.
#   --data=gs://PATH       Audio files, which every host downloads to the directory `data`.
#   --max-restarts=N       The maximum number of workload restarts (default: 10).
#   --grace=SECONDS        The time to write checkpoints after SIGTERM (default: 120).
#   --gcluster-flag=FLAG   An extra flag for `gcluster job submit`, such as --topology=4x4. Repeatable.
#   --dry-run              Print the command instead of running it.

# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$0")/common.sh"
name='' cluster='' type='' image='' zone='' project='' cache='' data='' max_restarts=10 grace=120 gcluster_flag=()
# SIGABRT, SIGKILL, SIGSEGV and SIGTERM. Without a list, gcluster would also restart after a config or data error.
readonly RESTART_STATUSES=134,137,139,143

run_gcluster_job() {
  require_executable gcluster
  run_command gcluster job "$1" "--cluster=$cluster" \
    ${zone:+"--location=$zone"} ${project:+"--project=$project"} "${@:2}"
}

parse_arguments 'prepare run delete' \
  'name= cluster= type= image= zone= project= cache= data= max-restarts= grace= gcluster-flag+' "$@"
require_options name cluster
if [[ $action == delete ]]; then
  run_gcluster_job cancel "$name"
else
  require_options type image
  require_integers max_restarts grace
  build_worker_args
  # On TPU7x, each of a host's two containers would compute and upload the same cache.
  [[ $action != prepare ]] || gcluster_flag+=(--gke-disable-parallel-containers)
  # Kubernetes signals only the container's first process, so Python must replace that shell through exec.
  command=$(quote_arguments exec bash launch/host/worker.sh "$action" "${sync_args[@]}" "${job_args[@]}")
  run_gcluster_job submit "--name=$name" "--compute-type=$type" "--image=$image" "--restarts=$max_restarts" \
    "--grace-period=${grace}s" "${gcluster_flag[@]}" "--restart-on-exit-codes=$RESTART_STATUSES" "--command=$command"
fi
