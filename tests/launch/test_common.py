"""Option parsing, dry runs and quoting, which all launch scripts have in common."""

import re
import shutil
import subprocess
import sysconfig

import pytest

from tests.launch.arguments import (
    CONFIG_FLAG,
    CREATE_OPTIONS,
    GKE_OPTIONS,
    JOB_ARGS,
    LAUNCH_DIRECTORY,
    MAIN_ARGS,
    SPECIAL_CHARACTER_ARGS,
    TPU_OPTIONS,
    WORKDIR_FLAG,
)

SCRIPT_PATHS = sorted(LAUNCH_DIRECTORY.rglob("*.sh"))


def test_scripts_pass_shellcheck():
    shellcheck = shutil.which("shellcheck", path=sysconfig.get_path("scripts")) or "shellcheck"
    result = subprocess.run([shellcheck, "--external-sources", *SCRIPT_PATHS], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_local_scripts_use_no_bash_4_features():
    bash_4_pattern = r"mapfile|readarray|(declare|local) -[Agn]|wait -n|&>>|\|&|;;?&|\[\[ -v|\$\{\w+(,|\^|@|\[-)"
    assert [path.name for path in LAUNCH_DIRECTORY.glob("*.sh") if re.search(bash_4_pattern, path.read_text())] == []


@pytest.mark.parametrize(
    "script", [path.relative_to(LAUNCH_DIRECTORY) for path in SCRIPT_PATHS if path.name != "common.sh"], ids=str
)
def test_help_prints_usage(mock_cluster, script):
    mock_cluster.run_script(script, "--help")
    assert f"Usage: {script.name}" in mock_cluster.stdout
    assert not mock_cluster.get_calls()


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (["tpu.sh"], "Missing action"),
        (["tpu.sh", "create", "delete", *TPU_OPTIONS], "Unexpected argument 'delete'"),
        (["tpu.sh", "delete"], "requires --name --zone"),
        (["tpu.sh", "delete", *TPU_OPTIONS, "--dryrun"], "Unknown option --dryrun"),
        (["tpu.sh", "delete", "--name", "pod"], "--name requires a value"),
        (["tpu.sh", "create", *TPU_OPTIONS], "requires --type --runtime"),
        (["tpu.sh", "run", *TPU_OPTIONS, "--recreate", *JOB_ARGS], "requires --type --runtime"),
        (["tpu.sh", "run", *TPU_OPTIONS, "--recreate=no", *JOB_ARGS], "takes no value"),
        (["tpu.sh", "run", *TPU_OPTIONS, "--max-restarts=-1", *JOB_ARGS], "non-negative integer"),
        (["tpu.sh", "run", *TPU_OPTIONS, CONFIG_FLAG], "go after --"),
        (["tpu.sh", "run", *TPU_OPTIONS, "--", CONFIG_FLAG], "requires --workdir"),
        (["tpu.sh", "run", *TPU_OPTIONS, "--", CONFIG_FLAG, "--workdir=runs/a"], "all hosts mount"),
        (["tpu.sh", "run", *TPU_OPTIONS, "--cache=here", *JOB_ARGS], "must be gs://"),
        (
            ["tpu.sh", "run", *TPU_OPTIONS, "--cache=gs://b/c", *JOB_ARGS, "--config.data.cache_dir=/c"],
            "mutually exclusive",
        ),
        (["tpu.sh", "prepare", *TPU_OPTIONS, *JOB_ARGS], "requires --cache"),
        (["tpu.sh", "install", *TPU_OPTIONS, "--extras=gcs,tfds"], "has no extra 'tfds'"),
        (["tpu.sh", "install", *TPU_OPTIONS, "--extras=tfds-audio]", "--package=a.whl"], "joined by commas"),
        (["tpu.sh", "install", *TPU_OPTIONS, "--extras=tfds-audio", "--package=fork>=1"], "in the requirement"),
        (["host/worker.sh", "install", f"--package={LAUNCH_DIRECTORY.parent}", "--extras=files"], "has no extra"),
        (["slurm.sh", "install", "--extras=gpu"], "has no extra 'gpu'"),
        (["slurm.sh", "run", "--extras=tfds-audio", *JOB_ARGS], "only to install"),
        (["gke.sh", "delete", "--cluster=c"], "requires --name"),
        (["gke.sh", "run", "--name=a", "--cluster=c", *JOB_ARGS], "requires --type --image"),
        (["slurm.sh", "run", "--", WORKDIR_FLAG], "requires --config"),
        (["slurm.sh", "run", "--nodes=0", *JOB_ARGS], "at least 1"),
        (["slurm.sh", "run", *JOB_ARGS, "--distributed"], "Remove --distributed"),
        (["slurm.sh", "run", "--array", *JOB_ARGS, "--trial", "1"], "mutually exclusive"),
    ],
)
def test_invalid_options_exit_with_usage_error(mock_cluster, args, expected_message):
    mock_cluster.run_script(*args, expected_status=2)
    assert expected_message in mock_cluster.stderr
    assert not mock_cluster.get_calls()


@pytest.mark.parametrize(
    "args",
    [
        ["tpu.sh", "install", *TPU_OPTIONS],
        ["tpu.sh", "prepare", *TPU_OPTIONS, "--cache=gs://b/c", *JOB_ARGS],
        ["tpu.sh", "run", *TPU_OPTIONS, *CREATE_OPTIONS, "--recreate", "--cache=gs://b/c", *JOB_ARGS],
        ["tpu.sh", "stop", *TPU_OPTIONS],
    ],
    ids=lambda args: args[1],
)
def test_dry_run_has_no_side_effects(mock_cluster, args):
    mock_cluster.run_script(args[0], "--dry-run", *args[1:])
    assert "gcloud compute tpus tpu-vm ssh pod" in mock_cluster.stdout
    assert not mock_cluster.get_calls()
    assert not any((mock_cluster.root / "tmp").iterdir())


@pytest.mark.parametrize(
    ("mock_name", "args"),
    [
        ("gcloud", ["tpu.sh", "create", *TPU_OPTIONS, *CREATE_OPTIONS, "--create-flag=--description=it's mine"]),
        ("gcloud", ["tpu.sh", "delete", *TPU_OPTIONS]),
        ("gcluster", ["gke.sh", "run", *GKE_OPTIONS, *JOB_ARGS, *SPECIAL_CHARACTER_ARGS]),
        ("gcluster", ["gke.sh", "delete", *GKE_OPTIONS]),
        ("sbatch", ["slurm.sh", "run", *JOB_ARGS, *SPECIAL_CHARACTER_ARGS]),
    ],
)
def test_dry_run_prints_exact_command(mock_cluster, mock_name, args):
    mock_cluster.run_script(args[0], "--dry-run", *args[1:])
    assert not mock_cluster.get_calls()
    mock_cluster.run_shell(mock_cluster.stdout)
    mock_cluster.run_script(*args)
    printed_call, actual_call = mock_cluster.get_calls(mock_name)
    assert printed_call == actual_call


@pytest.mark.parametrize("args", [["tpu.sh", "run", *TPU_OPTIONS], ["gke.sh", "run", *GKE_OPTIONS]], ids=["tpu", "gke"])
def test_arguments_reach_every_host_unchanged(mock_cluster, args):
    mock_cluster.run_script(*args, *JOB_ARGS, "--trial", "lq, q=0.5", *SPECIAL_CHARACTER_ARGS)
    expected = [*MAIN_ARGS, CONFIG_FLAG, *SPECIAL_CHARACTER_ARGS, WORKDIR_FLAG, "--trial=lq, q=0.5", "--distributed"]
    assert mock_cluster.get_calls("python@0") == mock_cluster.get_calls("python@1") == [expected]
    assert "output of python@1" in mock_cluster.stdout
    assert not [*mock_cluster.root.rglob("expanded")]
