"""A mock cluster: mock executables run each remote command locally, in one directory for each of two workers."""

import shutil
import signal
import subprocess

import pytest

from tests.launch.arguments import LAUNCH_DIRECTORY

# PATH contains only these and the mocks, so that no test can run a real gcloud, gcluster or sbatch.
SYSTEM_EXECUTABLES = """awk base64 bash cat cp date dirname env flock grep ln mkdir mktemp realpath rm sed setsid sleep
    tail touch tr true wc"""
TIMEOUT_S = 30

MOCK_HEADER = r"""#!/usr/bin/env bash
mock_name=${0##*/}${WORKER:+@$WORKER}
printf -v record '%s\037' "$mock_name" "$@"
printf '%s\036' "$record" >"$CLUSTER_ROOT/calls/${EPOCHREALTIME/[.,]/}.$$"
# Removes the first shell command from the queue $1, and evaluates it.
run_side_effect() {
  [[ -s $CLUSTER_ROOT/side_effects/$1 ]] || return 0
  read -r side_effect <"$CLUSTER_ROOT/side_effects/$1"
  sed -i 1d "$CLUSTER_ROOT/side_effects/$1"
  eval "$side_effect"
}
for argument; do
  case $argument in --worker=*) workers=${argument#*=} ;; --command=*) command=${argument#*=} ;; esac
done
"""
MOCK_SCRIPTS = {
    "gcloud": r"""
        if [[ $1 == storage ]]; then
          source=${*: -2:1} destination=${*: -1}
          source=${source/#gs:\//$CLUSTER_ROOT} destination=${destination/#gs:\//$CLUSTER_ROOT}
          [[ -d $source ]] && mkdir -p "$destination" && cp -R "$source/." "$destination"
          exit
        fi
        run_side_effect "$4"
        state=$(<"$CLUSTER_ROOT/state")
        case $4 in
          list) printf 'pod-2\tREADY\n'; [[ -z $state ]] || printf '%s\t%s\n' "$(<"$CLUSTER_ROOT/name")" "$state" ;;
          create) echo READY >"$CLUSTER_ROOT/state"; echo "$5" >"$CLUSTER_ROOT/name" ;;
          delete) : >"$CLUSTER_ROOT/state"; rm -rf "$CLUSTER_ROOT"/worker?/* ;;
          scp) for index in 0 1; do cp -R "$6" "$CLUSTER_ROOT/worker$index/${7#*:}" || exit; done ;;
          ssh)
            [[ $state == READY ]] || exit 1
            run_on_worker() {
              cd "$CLUSTER_ROOT/worker$1" && export WORKER=$1
              if [[ -e $CLUSTER_ROOT/drop_connection && $command == *' run '* ]]; then
                # The connection drops after the job has started, and gcloud retries the command.
                setsid bash -c "$command" &
                until [[ -e $CLUSTER_ROOT/started$1 ]]; do sleep 0.02; done
                kill -KILL -- "-$!"
                (sleep 0.2; touch "$CLUSTER_ROOT/unblock") &
              fi
              bash -c "$command"
            }
            for index in ${workers/all/0 1}; do run_on_worker "$index" & pids+=($!); done
            for pid in "${pids[@]}"; do wait "$pid" || first_failure=${first_failure:-$?}; done
            exit "${first_failure:-0}"
        esac
    """,
    "python": r"""
        [[ $3 != trials ]] || { printf 'cce\nlq, q=0.5\nprune\n'; run_side_effect trials; exit; }
        [[ $3 != prepare ]] || { mkdir -p cache/features; echo "$JAX_PLATFORMS" >cache/features/platform; }
        preempt_tpu() { echo PREEMPTED >"$CLUSTER_ROOT/state"; exit 143; }
        block_process() {
          trap 'touch "$CLUSTER_ROOT/checkpoint$WORKER"; exit 143' TERM
          touch "$CLUSTER_ROOT/started$WORKER"
          until [[ -e $CLUSTER_ROOT/unblock ]] || ((SECONDS > 20)); do sleep 0.02; done
        }
        echo "$NOISY_SED_JOIN_TIMEOUT_S" >"$CLUSTER_ROOT/join_timeout$WORKER"
        run_side_effect "$mock_name"
        echo "output of $mock_name"
    """,
    "python3": r"""
        case $3 in
          trials) echo cce ;;
          wheel) touch "${6#*=}/noisy_sed-1-py3-none-any.whl" ;;
          install) mkdir -p uv/bin && ln -s "$CLUSTER_ROOT/uv" uv/bin/uv ;;
        esac
    """,
    # The flags are those of cmd/job/job.go and submit.go in GoogleCloudPlatform/cluster-toolkit, without Pathways.
    "gcluster": r"""
        reject() { echo "Error: $*" >&2; exit 1; }
        flags='cluster location project gke-namespace skip-prereqs' required='cluster location project'
        case "$1 $2" in
          'job submit')
            required+=' name command compute-type image'
            flags+=' image base-image build-context command compute-type dry-run-out platform mount name queue
              num-nodes num-slices restarts gke-ttl-after-finished grace-period gke-disable-parallel-containers
              placement-policy node-constraint cpu-affinity restart-on-exit-codes image-pull-secret service-account
              topology gke-scheduler await-job-completion timeout priority verbose gke-nap-provisioning
              gke-nap-reservation' ;;
          'job cancel') ;;
          *) reject "unknown command $1 $2" ;;
        esac
        for argument in "${@:3}"; do
          [[ $argument == -* ]] || { names+=("$argument"); continue; }
          flag=${argument%%=*} flag=${flag#--}
          [[ " $flags " == *[[:space:]]"$flag"[[:space:]]* ]] || reject "unknown flag: --$flag"
          given+=" $flag "
        done
        for flag in $required; do [[ $given == *" $flag "* ]] || reject "--$flag is required"; done
        [[ $2 == submit ]] || { ((${#names[@]} == 1)) || reject "expected one workload name"; exit; }
        cd "$CLUSTER_ROOT/container"
        for index in 0 1; do
          # Kubernetes replaces $$ with $.
          WORKER=$index JOB_COMPLETION_INDEX=$index bash -c "${command//\$\$/\$}" || exit
        done
    """,
    "sbatch": r"""
        while [[ $1 == -* ]]; do [[ $1 != --array=* ]] || last_index=${1##*-}; shift; done
        cp "$1" "$CLUSTER_ROOT/spooled"
        export SLURM_JOB_ID=7
        echo 7 && exec >>slurm-7.out
        [[ $last_index ]] || exec bash "$CLUSTER_ROOT/spooled" "${@:2}"
        for ((index = 0; index <= last_index; index++)); do
          SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=$index bash "$CLUSTER_ROOT/spooled" "${@:2}"
        done
    """,
    "srun": 'run_side_effect srun; exec "$@"',
    "scontrol": "",
    "docker": "",
}


class MockCluster:
    """Runs the launch scripts against the mocks. On worker N, the mock `name` is recorded as `name@N`."""

    def __init__(self, root, bin_directory):
        self.root = root
        self.environment = {"PATH": str(bin_directory), "CLUSTER_ROOT": str(root), "TMPDIR": str(root / "tmp")}
        self.environment |= {"LC_ALL": "C.UTF-8", "BASH_COMPAT": "3.2"}
        for name in ("calls", "side_effects", "tmp", "home", "container", "worker0", "worker1"):
            (root / name).mkdir()
        (root / "container/launch").symlink_to(LAUNCH_DIRECTORY)
        (root / "uv").symlink_to(bin_directory / "scontrol")  # any mock that only records its calls
        (root / "state").write_text("READY")
        (root / "name").write_text("pod")
        for worker_index in range(2):
            shutil.copytree(LAUNCH_DIRECTORY, self.get_worker_directory(worker_index) / "upload")

    def get_worker_directory(self, worker_index):
        return self.root / f"worker{worker_index}/noisy_sed_pod"

    def set_side_effects(self, name, *commands):
        """Queues shell `commands`, one for each successive call of the mock or subcommand `name`."""
        (self.root / "side_effects" / name).write_text("".join(f"{command}\n" for command in commands))

    def start_script(self, script, *args):
        return subprocess.Popen(
            [LAUNCH_DIRECTORY / script, *args],
            cwd=self.root / "home",
            env=self.environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background pytest ignores SIGINT
        )

    def run_script(self, script, *args, expected_status=0):
        process = self.start_script(script, *args)
        self.stdout, self.stderr = process.communicate(timeout=TIMEOUT_S)
        assert process.returncode == expected_status, self.stderr

    def run_shell(self, commands):
        subprocess.run(
            ["bash", "-ec", commands], cwd=self.root / "home", env=self.environment, check=True, timeout=TIMEOUT_S
        )

    def get_calls(self, mock_name=None):
        """Returns the arguments of each call of `mock_name`, or of any mock, in chronological order."""
        text = "".join(path.read_text("utf-8") for path in sorted((self.root / "calls").iterdir()))
        calls = [record.split("\037")[:-1] for record in text.split("\036")[:-1]]
        return [call[1:] for call in calls if mock_name in (None, call[0])]

    def get_lifecycle_calls(self):
        return [call[3] for call in self.get_calls("gcloud") if call[3] in ("create", "delete")]


@pytest.fixture(scope="session")
def mock_bin_directory(tmp_path_factory):
    if not all(map(shutil.which, SYSTEM_EXECUTABLES.split())):
        pytest.skip("the worker scripts require Linux")
    directory = tmp_path_factory.mktemp("bin")
    for name in SYSTEM_EXECUTABLES.split():
        (directory / name).symlink_to(shutil.which(name))
    for name, script in MOCK_SCRIPTS.items():
        (directory / name).write_text(MOCK_HEADER + script)
        (directory / name).chmod(0o755)
    return directory


@pytest.fixture
def mock_cluster(tmp_path, mock_bin_directory):
    yield MockCluster(tmp_path, mock_bin_directory)
    (tmp_path / "unblock").touch()
