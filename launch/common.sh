# shellcheck shell=bash
# Functions of all launch scripts. They must run under macOS's bash 3.2, where `set -u` would reject empty arrays.
set -eo pipefail

action='' dry_run='' extras='' forwarded_args=()
workdir='' trial='' config='' config_flags=()

log_message() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }
exit_with_error() { log_message "$@"; exit 1; }
exit_with_usage_error() { log_message "$@"; exit 2; }

# Prints the calling script's header comment.
print_usage() { sed -n '2,/^$/s/^# \{0,1\}//p' "$0"; }

# parse_arguments ACTIONS OPTIONS ARGUMENT...
# Sets `action`, `forwarded_args` (the arguments after --), and one variable per option, with `_` for `-` in its name.
# In OPTIONS, `name` is a boolean flag, `name=` takes a value, and `name+` is repeatable.
parse_arguments() {
  local actions=$1 options=" dry-run $2 " option variable
  shift 2
  while (($#)); do
    case $1 in
      -h | --help) print_usage; exit ;;
      --) shift; forwarded_args=("$@"); break ;;
      --*)
        option=${1%%=*} option=${option#--} variable=${option//-/_}
        [[ $option != *[!a-z-]* ]] || option='?'
        if [[ $options == *" $option "* ]]; then
          [[ $1 != *=* ]] || exit_with_usage_error "--$option takes no value, got '${1#*=}'."
          printf -v "$variable" 1
        elif [[ $options != *" $option"[=+]" "* ]]; then
          exit_with_usage_error "Unknown option ${1%%=*}. Flags for noisy_sed go after --. See --help."
        elif [[ $1 != "--$option="?* ]]; then
          exit_with_usage_error "--$option requires a value: expected --$option=VALUE, got '$1'."
        elif [[ $options == *" $option= "* ]]; then
          printf -v "$variable" %s "${1#*=}"
        else
          eval "$variable"'+=("${1#*=}")'
        fi
        ;;
      *)
        [[ -z $action && " $actions " == *" $1 "* ]] ||
          exit_with_usage_error "Unexpected argument '$1': expected exactly one action of: $actions."
        action=$1
        ;;
    esac
    shift
  done
  [[ $action ]] || exit_with_usage_error "Missing action: expected one of: $actions. See --help."
}

require_options() {
  local option missing_options=''
  for option; do [[ ${!option} ]] || missing_options+=" --${option//_/-}"; done
  [[ -z $missing_options ]] || exit_with_usage_error "$action requires$missing_options. See --help."
}

require_integers() {
  local option
  for option; do
    case ${!option} in
      *[!0-9]* | 0?*)
        exit_with_usage_error "--${option//_/-} must be a non-negative integer without leading zeros, got '${!option}'."
        ;;
    esac
  done
}

# check_extras PROJECT_DIRECTORY
# Checks `extras`, against the project's pyproject.toml if there is one. pip would only warn of an unknown extra.
check_extras() {
  local extra pattern='^[a-z0-9-]+(,[a-z0-9-]+)*$'
  [[ -z $extras || $extras =~ $pattern ]] ||
    exit_with_usage_error "--extras must be names joined by commas, such as cuda,tfds-audio, got '$extras'."
  [[ -f $1/pyproject.toml ]] || return 0
  for extra in ${extras//,/ }; do
    [[ $(sed -n '/^\[project.optional-dependencies\]/,/^\[/p' "$1/pyproject.toml") == *$'\n'"$extra = "* ]] ||
      exit_with_usage_error "--extras: $1/pyproject.toml has no extra '$extra'."
  done
}

require_executable() {
  [[ $dry_run ]] || command -v "$1" >/dev/null || exit_with_error "$1 is not installed, or not on the PATH."
}

# Prints its arguments as one line of ASCII that bash parses back unchanged. Unlike printf %q, it never emits a
# newline, `$(` or `$$`: gcluster inserts the line into YAML, and Kubernetes rewrites the last two.
quote_arguments() {
  local LC_ALL=C argument escaped character code index line=''
  for argument; do
    case $argument in
      *[!\ -~]* | *[\'\$]*)
        escaped=''
        for ((index = 0; index < ${#argument}; index++)); do
          character=${argument:index:1}
          case $character in
            \' | \\) character=\\$character ;;
            \$ | [!\ -~])
              printf -v code %d "'$character"
              printf -v character '\\x%02x' $((code & 255))
              ;;
          esac
          escaped+=$character
        done
        line+=" \$'$escaped'"
        ;;
      '' | *[!A-Za-z0-9_./:=@%+,-]*) line+=" '$argument'" ;;
      *) line+=" $argument" ;;
    esac
  done
  printf '%s\n' "${line# }"
}

# Runs a command, or prints it under --dry-run. Every command with a side effect must use this.
run_command() { if [[ $dry_run ]]; then quote_arguments "$@"; else "$@"; fi; }

# Splits `forwarded_args` into `config`, `workdir`, `trial` and `config_flags` (all other arguments).
parse_forwarded_args() {
  set -- "${forwarded_args[@]}"
  while (($#)); do
    case $1 in
      --config | --workdir | --trial)
        (($# > 1)) || exit_with_usage_error "$1 requires a value."
        set -- "$1=$2" "${@:3}"
        continue
        ;;
      --config=*) config=${1#*=} ;;
      --workdir=*) workdir=${1#*=} ;;
      --trial=*) trial=${1#*=} ;;
      --distributed | --coordinator | --coordinator=*)
        exit_with_usage_error "Remove $1: this script configures distributed training."
        ;;
      *) config_flags+=("$1") ;;
    esac
    shift
  done
  [[ $config ]] || exit_with_usage_error "$action requires --config=FILE after --."
  [[ $action == run ]] || workdir=''
  [[ $workdir || $action != run ]] ||
    exit_with_usage_error "run requires --workdir=DIRECTORY after --, so that a restart can resume."
}

# Sets `sync_args` and `job_args`, the arguments of host/worker.sh, for hosts that cannot read the local file system.
build_worker_args() {
  local option
  parse_forwarded_args
  [[ $action != prepare ]] || require_options cache
  [[ $action != run || $workdir == gs://?* || $workdir == /* ]] ||
    exit_with_usage_error "--workdir must be gs://BUCKET/PATH or an absolute path that all hosts mount, got '$workdir'."
  sync_args=(${cache:+"--cache=$cache"} ${data:+"--data=$data"}) job_args=()
  for option in "${sync_args[@]}"; do
    [[ ${option#*=} == gs://?* ]] || exit_with_usage_error "${option%%=*} must be gs://BUCKET/PATH, got '${option#*=}'."
  done
  if [[ -f $config ]]; then
    job_args=("--file=sent/${config##*/}" "--content=$(base64 <"$config" | tr -d '\n')")
    config=sent/${config##*/}
  elif [[ $config != configs/* && $config != /* ]]; then
    exit_with_error "Config file $config does not exist."
  fi
  job_args+=(-- "--config=$config" "${config_flags[@]}")
  if [[ $cache ]]; then
    [[ " ${config_flags[*]}" != *" --config.data.cache_dir"* ]] ||
      exit_with_usage_error "--cache and --config.data.cache_dir are mutually exclusive."
    job_args+=(--config.data.cache_dir=cache)
  fi
  [[ $action != run ]] || job_args+=("--workdir=$workdir" ${trial:+"--trial=$trial"} --distributed)
}
