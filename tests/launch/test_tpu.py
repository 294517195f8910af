import contextlib
import os
import shutil
import signal
import time

import pytest

from tests.launch.arguments import CONFIG_FLAG, CREATE_OPTIONS, JOB_ARGS, MAIN_ARGS, TPU_OPTIONS, WORKDIR_FLAG


@pytest.fixture
def running_launcher(mock_cluster):
    """A tpu.sh process whose job has started on both workers."""
    for worker_index in range(2):
        mock_cluster.set_side_effects(f"python@{worker_index}", "block_process")
    launcher = mock_cluster.start_script("tpu.sh", "run", *TPU_OPTIONS, *JOB_ARGS)
    deadline = time.monotonic() + 20
    while len([*mock_cluster.root.glob("started?")]) < 2:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    yield launcher
    if launcher.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(launcher.pid, signal.SIGKILL)
    launcher.communicate()


def test_local_config_is_uploaded(mock_cluster):
    text = "# it's $(mine) ☃\n" * 20
    (mock_cluster.root / "home/my config.py").write_text(text, "utf-8")
    mock_cluster.run_script("tpu.sh", "run", *TPU_OPTIONS, "--", "--config", "my config.py", WORKDIR_FLAG)
    remote_path = mock_cluster.get_calls("python@1")[0][2].removeprefix("--config=")
    assert (mock_cluster.get_worker_directory(1) / remote_path).read_text("utf-8") == text
    mock_cluster.run_script("tpu.sh", "run", *TPU_OPTIONS, "--", "--config=absent.py", WORKDIR_FLAG, expected_status=1)
    assert "Config file absent.py does not exist" in mock_cluster.stderr


def test_create_and_delete_forward_options_to_gcloud(mock_cluster):
    mock_cluster.run_script("tpu.sh", "create", *TPU_OPTIONS, *CREATE_OPTIONS, "--project=p", "--create-flag=--spot")
    mock_cluster.run_script("tpu.sh", "delete", *TPU_OPTIONS)
    assert [" ".join(call) for call in mock_cluster.get_calls()] == [
        "compute tpus tpu-vm create pod --accelerator-type=v5litepod-16 --version=image --spot --zone=z --project=p",
        "compute tpus tpu-vm delete pod --quiet --zone=z",
    ]


@pytest.mark.parametrize(
    ("options", "expected_requirement"),
    [
        ([], "upload/noisy_sed-1-py3-none-any.whl[tpu,gcs]"),
        (["--package=custom.whl"], "upload/custom.whl[tpu,gcs]"),
        (["--package=git+https://example.org/a@v1"], "noisy_sed[tpu,gcs] @ git+https://example.org/a@v1"),
        (["--extras=bench,tfds-audio"], "upload/noisy_sed-1-py3-none-any.whl[tpu,gcs,bench,tfds-audio]"),
        (
            ["--package=https://example.org/a", "--extras=tfds-audio"],
            "noisy_sed[tpu,gcs,tfds-audio] @ https://example.org/a",
        ),
        (["--package=fork[tpu] >= 1"], "fork[tpu] >= 1"),
    ],
)
def test_install_passes_requirement_to_every_worker(mock_cluster, options, expected_requirement):
    (mock_cluster.root / "home/custom.whl").touch()
    mock_cluster.run_script("tpu.sh", "install", *TPU_OPTIONS, *options)
    assert mock_cluster.get_calls("uv@0")[-1][-1] == mock_cluster.get_calls("uv@1")[-1][-1] == expected_requirement
    assert not any((mock_cluster.root / "tmp").iterdir())


def test_data_is_prepared_once_and_copied_to_every_worker(mock_cluster):
    (mock_cluster.root / "bucket/sounds").mkdir(parents=True)
    (mock_cluster.root / "bucket/sounds/1.wav").touch()
    args = [*TPU_OPTIONS, "--cache=gs://bucket/cache", "--data=gs://bucket/sounds", *JOB_ARGS]
    mock_cluster.run_script("tpu.sh", "prepare", *args)
    assert mock_cluster.get_calls("python@0") == [[*MAIN_ARGS, "prepare", CONFIG_FLAG, "--config.data.cache_dir=cache"]]
    assert not mock_cluster.get_calls("python@1")
    mock_cluster.run_script("tpu.sh", "run", *args)
    assert (mock_cluster.get_worker_directory(1) / "cache/features/platform").read_text() == "cpu\n"
    assert (mock_cluster.get_worker_directory(1) / "data/1.wav").exists()
    assert "--config.data.cache_dir=cache" in mock_cluster.get_calls("python@1")[0]


def test_missing_cache_is_not_retried(mock_cluster):
    mock_cluster.run_script("tpu.sh", "run", *TPU_OPTIONS, "--cache=gs://bucket/absent", *JOB_ARGS, expected_status=1)
    assert "Run the prepare action first" in mock_cluster.stdout
    assert len(mock_cluster.get_calls("gcloud@0")) == 1


@pytest.mark.parametrize(
    ("worker_statuses", "expected_attempt_count", "expected_status"),
    [
        ((1, 1), 1, 1),
        ((134, 1), 1, 1),  # a file is missing on one worker
        ((2, 2), 1, 2),
        ((143, 130), 1, 1),  # the stop request reached only one worker before the job exited
        ((143, 143), 2, 0),
        ((1, 137), 2, 0),  # worker 0 failed only because its peer was killed
    ],
)
def test_only_interruptions_are_restarted(mock_cluster, worker_statuses, expected_attempt_count, expected_status):
    for worker_index, exit_status in enumerate(worker_statuses):
        mock_cluster.set_side_effects(f"python@{worker_index}", f"exit {exit_status}")
    mock_cluster.run_script("tpu.sh", "run", *TPU_OPTIONS, *JOB_ARGS, expected_status=expected_status)
    expected_call = [*MAIN_ARGS, CONFIG_FLAG, WORKDIR_FLAG, "--distributed"]
    assert mock_cluster.get_calls("python@0") == [expected_call] * expected_attempt_count
    assert not mock_cluster.get_lifecycle_calls()


def test_max_restarts_limits_attempts(mock_cluster):
    mock_cluster.set_side_effects("python@0", *["exit 134"] * 3)
    mock_cluster.run_script("tpu.sh", "run", *TPU_OPTIONS, "--max-restarts=1", *JOB_ARGS, expected_status=1)
    assert len(mock_cluster.get_calls("python@0")) == 2
    assert "Reached --max-restarts=1" in mock_cluster.stderr


def test_preempted_tpu_is_not_recreated_by_default(mock_cluster):
    mock_cluster.set_side_effects("python@1", "preempt_tpu")
    mock_cluster.run_script("tpu.sh", "run", *TPU_OPTIONS, *CREATE_OPTIONS, *JOB_ARGS, expected_status=1)
    assert "--recreate" in mock_cluster.stderr
    assert not mock_cluster.get_lifecycle_calls()


def test_recreate_retries_failed_creation(mock_cluster):
    mock_cluster.set_side_effects("python@0", "exit 1")
    mock_cluster.set_side_effects("python@1", "preempt_tpu")
    mock_cluster.set_side_effects("create", "exit 1")
    mock_cluster.run_script(
        "tpu.sh", "run", *TPU_OPTIONS, *CREATE_OPTIONS, "--recreate", "--extras=tfds-audio", *JOB_ARGS
    )
    assert mock_cluster.get_lifecycle_calls() == ["delete", "create", "create"]
    assert mock_cluster.get_calls("uv@1")[-1][-1].endswith("[tpu,gcs,tfds-audio]")
    assert mock_cluster.get_calls("uv@1")[-1][:2] == ["pip", "install"]
    first_call, second_call = mock_cluster.get_calls("python@1")
    assert first_call == second_call


@pytest.mark.parametrize(("state", "expected_message"), [("", "TPU pod does not exist"), ("STOPPED", "is STOPPED")])
def test_externally_deleted_or_stopped_tpu_is_not_recreated(mock_cluster, state, expected_message):
    (mock_cluster.root / "state").write_text(state)
    mock_cluster.run_script("tpu.sh", "run", *TPU_OPTIONS, *CREATE_OPTIONS, "--recreate", *JOB_ARGS, expected_status=1)
    assert expected_message in mock_cluster.stderr
    assert not mock_cluster.get_lifecycle_calls()


def test_run_waits_while_tpu_is_repairing(mock_cluster):
    mock_cluster.set_side_effects("list", "echo pod REPAIRING; exit")
    mock_cluster.run_script("tpu.sh", "run", *TPU_OPTIONS, "--max-restarts=0", *JOB_ARGS)
    assert "REPAIRING" in mock_cluster.stderr


def test_unreachable_or_uninstalled_pod_is_not_retried(mock_cluster):
    mock_cluster.set_side_effects("ssh", "exit 1")
    mock_cluster.run_script("tpu.sh", "run", *TPU_OPTIONS, *JOB_ARGS, expected_status=1)
    assert "Cannot connect to pod" in mock_cluster.stderr
    shutil.rmtree(mock_cluster.get_worker_directory(1))
    mock_cluster.run_script("tpu.sh", "run", *TPU_OPTIONS, *JOB_ARGS, expected_status=1)
    assert "Run the install action first" in mock_cluster.stderr


def test_retried_connection_attaches_to_running_job(mock_cluster):
    (mock_cluster.root / "drop_connection").touch()
    for worker_index in range(2):
        mock_cluster.set_side_effects(f"python@{worker_index}", "block_process")
    mock_cluster.run_script("tpu.sh", "run", *TPU_OPTIONS, "--max-restarts=0", *JOB_ARGS)
    assert len(mock_cluster.get_calls("python@0")) == len(mock_cluster.get_calls("python@1")) == 1
    assert "output of python@0" in mock_cluster.stdout


def test_rerun_stops_and_resumes_job_of_killed_launcher(mock_cluster, running_launcher):
    os.killpg(running_launcher.pid, signal.SIGKILL)
    mock_cluster.run_script("tpu.sh", "run", *TPU_OPTIONS, *JOB_ARGS)
    assert (mock_cluster.root / "checkpoint1").stat().st_mtime <= max(
        path.stat().st_mtime for path in (mock_cluster.get_worker_directory(1) / "jobs").glob("*/owner")
    )
    assert len(mock_cluster.get_calls("python@1")) == 2


def test_run_with_different_workdir_fails_while_job_is_running(mock_cluster, running_launcher):
    mock_cluster.run_script(
        "tpu.sh", "run", *TPU_OPTIONS, "--", CONFIG_FLAG, "--workdir=gs://bucket/other", expected_status=2
    )
    assert "busy with gs://bucket/a run" in mock_cluster.stderr
    assert not [*mock_cluster.root.glob("checkpoint?")]
    mock_cluster.run_script("tpu.sh", "stop", *TPU_OPTIONS)
    assert running_launcher.wait(20) == 130
    assert len([*mock_cluster.root.glob("checkpoint?")]) == 2
    assert len(mock_cluster.get_calls("python@0")) == 1


def test_sigint_writes_checkpoints_and_stops(mock_cluster, running_launcher):
    os.killpg(running_launcher.pid, signal.SIGINT)
    assert running_launcher.wait(20) == 130
    assert len([*mock_cluster.root.glob("checkpoint?")]) == 2
