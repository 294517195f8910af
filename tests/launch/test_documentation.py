"""Runs the commands in docs/pods.md verbatim against the mock cluster."""

import re

import pytest

from tests.launch.arguments import CONFIG_FLAG, LAUNCH_DIRECTORY, MAIN_ARGS, REPOSITORY_ROOT

DOCUMENTATION = (REPOSITORY_ROOT / "docs/pods.md").read_text("utf-8")


def extract_commands(heading):
    section = next(part for part in DOCUMENTATION.split("\n## ") if part.startswith(f"{heading}\n"))
    return "\n".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL))


def run_documented_commands(mock_cluster, heading):
    (mock_cluster.root / "home/launch").symlink_to(LAUNCH_DIRECTORY)
    mock_cluster.run_shell(extract_commands(heading))


def test_every_documented_command_is_in_tested_section():
    sections = "\n".join(map(extract_commands, ["Cloud TPU", "GKE", "Slurm"]))
    assert sections.count("launch/") == "".join(DOCUMENTATION.split("```")[1::2]).count("launch/")


@pytest.mark.parametrize("heading", ["Cloud TPU", "GKE"])
def test_cloud_example_prepares_once_and_trains_on_every_host(mock_cluster, heading):
    run_documented_commands(mock_cluster, heading)
    prepare_call, train_call = mock_cluster.get_calls("python@0")
    assert prepare_call[:3] == [*MAIN_ARGS, "prepare"]
    assert (mock_cluster.root / "BUCKET/cache/features/platform").exists()
    assert mock_cluster.get_calls("python@1") == [train_call]
    assert {CONFIG_FLAG, "--workdir=gs://BUCKET/table1", "--distributed"} <= set(train_call)
    assert {"delete", "cancel"} & set(mock_cluster.get_calls()[-1])


def test_slurm_example_array_depends_on_prepare_job(mock_cluster):
    run_documented_commands(mock_cluster, "Slurm")
    _, array_call = mock_cluster.get_calls("sbatch")
    assert {"--dependency=afterok:7", "--array=0-0"} <= set(array_call)
    _, prepare_call, _, train_call = mock_cluster.get_calls("python3")
    assert (prepare_call[:3], train_call[-1]) == ([*MAIN_ARGS, "prepare"], "--trial=0")
