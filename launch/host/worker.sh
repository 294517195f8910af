#!/usr/bin/env bash
# Runs an action of tpu.sh or gke.sh in the current directory of a TPU worker or a GKE container.
#
# Usage: worker.sh install [--package=PACKAGE] [--extras=NAME,...]
#        worker.sh fetch|prepare|run [--cache=gs://...] [--data=gs://...] [--file=PATH --content=BASE64] [-- FLAG...]

# shellcheck source-path=SCRIPTDIR source=../common.sh
source "$(dirname "$0")/../common.sh"
package='' cache='' data='' file='' content=''
export PATH=$PWD/venv/bin:$PATH PYTHONUNBUFFERED=1

sync_directory() { run_command gcloud storage rsync --recursive "$@"; }

# The TPU image's Python may be too old, so uv downloads the required version.
install_package() {
  local wheels=(upload/*.whl) all_extras=tpu,gcs${extras:+,$extras}
  check_extras "$package"
  case $package in
    '') package="${wheels[0]}[$all_extras]" ;;
    git+* | http://* | https://*) package="noisy_sed[$all_extras] @ $package" ;;
    /*) [[ ! -d $package ]] || package+="[$all_extras]" ;;
  esac
  [[ -x uv/bin/uv ]] || run_command python3 -m pip install --quiet --target=uv uv
  run_command uv/bin/uv venv --clear --python=3.14 venv
  run_command uv/bin/uv pip install --python=venv/bin/python --reinstall-package=noisy_sed "$package"
}

fetch_data() {
  [[ $data ]] || return 0
  run_command mkdir -p data
  sync_directory --delete-unmatched-destination-objects "$data" data
}

fetch_cache() {
  [[ $cache ]] || return 0
  # SQLite would apply a killed process's journal to the downloaded index, and corrupt it.
  run_command rm -f cache/features/*/index.sqlite*
  run_command mkdir -p cache
  sync_directory "$cache" cache
}

parse_arguments 'install fetch prepare run' 'package= extras= cache= data= file= content=' "$@"
if [[ $file && -z $dry_run ]]; then
  mkdir -p "${file%/*}"
  base64 --decode <<<"$content" >"$file"
fi
case $action in
  install) install_package ;;
  fetch | run)
    fetch_data
    fetch_cache || exit_with_error "Cannot download the cache $cache. Run the prepare action first."
    # Hosts that have just downloaded can be far apart, and the first waits for the last.
    [[ -z $cache$data ]] || export NOISY_SED_JOIN_TIMEOUT_S=${NOISY_SED_JOIN_TIMEOUT_S:-86400}
    [[ $action == fetch ]] || run_command exec python -m noisy_sed.main "${forwarded_args[@]}"
    ;;
  prepare)
    # On GKE, every host of the slice runs this command.
    [[ ${JOB_COMPLETION_INDEX:-0} == 0 ]] || exit 0
    fetch_data
    fetch_cache || log_message "Starting with an empty cache."
    # A single host cannot initialise a pod's TPUs.
    run_command env JAX_PLATFORMS=cpu python -m noisy_sed.main prepare "${forwarded_args[@]}"
    sync_directory '--exclude=tfds/downloads/.*' cache "$cache"
    ;;
esac
