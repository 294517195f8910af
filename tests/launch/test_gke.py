import re

import pytest

from tests.launch.arguments import GKE_OPTIONS, JOB_ARGS, LAUNCH_DIRECTORY, REPOSITORY_ROOT, SPECIAL_CHARACTER_ARGS


def test_command_is_yaml_safe_and_uses_exec(mock_cluster):
    mock_cluster.run_script(
        "gke.sh", "run", *GKE_OPTIONS, "--gcluster-flag=--priority=high", *JOB_ARGS, *SPECIAL_CHARACTER_ARGS
    )
    *flags, command = mock_cluster.get_calls("gcluster")[0]
    assert " ".join(flags) == (
        "job submit --cluster=c --location=z --project=p --name=job --compute-type=v6e-16 --image=image --restarts=10 "
        "--grace-period=120s --priority=high --restart-on-exit-codes=134,137,139,143"
    )
    assert re.fullmatch(r"--command=exec [ -~]+", command)
    assert "$(" not in command


def test_flag_that_gcluster_lacks_fails(mock_cluster):
    mock_cluster.run_script("gke.sh", "run", *GKE_OPTIONS, "--gcluster-flag=--tpu-type=a", *JOB_ARGS, expected_status=1)
    assert "unknown flag: --tpu-type" in mock_cluster.stderr


def test_delete_cancels_workload(mock_cluster):
    mock_cluster.run_script("gke.sh", "delete", *GKE_OPTIONS)
    assert mock_cluster.get_calls() == [["job", "cancel", "--cluster=c", "--location=z", "--project=p", "job"]]


def test_hosts_that_download_wait_a_day_for_each_other(mock_cluster):
    (mock_cluster.root / "bucket/sounds").mkdir(parents=True)
    mock_cluster.run_script("gke.sh", "run", *GKE_OPTIONS, "--data=gs://bucket/sounds", *JOB_ARGS)
    assert [path.read_text() for path in mock_cluster.root.glob("join_timeout?")] == ["86400\n"] * 2


@pytest.mark.parametrize(
    ("extras", "expected_extras"), [("", "tpu,gcs"), ("bench,tfds-audio", "tpu,gcs,bench,tfds-audio")]
)
def test_image_installs_extras(mock_cluster, extras, expected_extras):
    *_, argument_line, run_line = (LAUNCH_DIRECTORY / "Dockerfile").read_text().splitlines()
    assert argument_line == "ARG EXTRAS"
    command = run_line.removeprefix("RUN ").replace("/source", str(REPOSITORY_ROOT))
    mock_cluster.run_shell(f"cd ../container; EXTRAS={extras}; {command}")
    assert mock_cluster.get_calls("uv")[-1][-1] == f"{REPOSITORY_ROOT}[{expected_extras}]"


def test_prepare_runs_on_one_host(mock_cluster):
    mock_cluster.run_script("gke.sh", "prepare", *GKE_OPTIONS, "--cache=gs://bucket/cache", *JOB_ARGS)
    assert (mock_cluster.root / "bucket/cache/features/platform").exists()
    assert not mock_cluster.get_calls("python@1")
    assert "--gke-disable-parallel-containers" in mock_cluster.get_calls("gcluster")[0]
