import pytest

from tests.launch.arguments import (
    CONFIG_FLAG,
    JOB_ARGS,
    MAIN_ARGS,
    REPOSITORY_ROOT,
    SPECIAL_CHARACTER_ARGS,
    WORKDIR_FLAG,
)


@pytest.mark.parametrize(
    ("options", "flags", "extra_args"),
    [
        (["--gpus=4"], ["--nodes=1", "--ntasks-per-node=1", "--gpus-per-node=4"], []),
        (["--nodes=2", "--gpus=4"], ["--nodes=2", "--ntasks-per-node=4", "--gpus-per-node=4"], ["--distributed"]),
        (["--nodes=2", "--gpus=0"], ["--nodes=2", "--ntasks-per-node=1"], ["--distributed"]),
    ],
)
def test_nodes_and_gpus_determine_task_layout(mock_cluster, options, flags, extra_args):
    mock_cluster.run_script(
        "slurm.sh",
        "run",
        "--python=python",
        *options,
        "--sbatch-flag=--comment=a b",
        *JOB_ARGS,
        *SPECIAL_CHARACTER_ARGS,
    )
    expected = [*flags, "--requeue", "--signal=TERM@300", "--open-mode=append", "--comment=a b"]
    assert mock_cluster.get_calls("sbatch")[0][2 : 2 + len(expected)] == expected
    assert mock_cluster.get_calls("python") == [
        [*MAIN_ARGS, CONFIG_FLAG, *SPECIAL_CHARACTER_ARGS, WORKDIR_FLAG, *extra_args]
    ]
    assert len(mock_cluster.get_calls("srun")) == 1


def test_install_passes_extras_to_pip(mock_cluster):
    mock_cluster.run_script("slurm.sh", "install", "--python=python", "--extras=cuda,tfds-audio")
    assert mock_cluster.get_calls() == [
        ["-m", "pip", "install", "--editable", f"{REPOSITORY_ROOT.resolve()}[cuda,tfds-audio]"]
    ]


def test_prepare_runs_in_one_task(mock_cluster):
    mock_cluster.run_script("slurm.sh", "prepare", "--python=python", "--nodes=2", "--array", *JOB_ARGS)
    assert mock_cluster.get_calls("python") == [[*MAIN_ARGS, "prepare", CONFIG_FLAG]]
    assert not [
        flag for flag in mock_cluster.get_calls("sbatch")[0] if flag.startswith(("--gpus", "--array", "--nodes=2"))
    ]


def test_array_runs_one_trial_per_task_and_requeues_only_interrupted_task(mock_cluster):
    mock_cluster.set_side_effects("python", ":", "exit 143")
    mock_cluster.run_script("slurm.sh", "run", "--python=python", "--array", *JOB_ARGS)
    tasks = [[*MAIN_ARGS, CONFIG_FLAG, WORKDIR_FLAG, f"--trial={trial_index}"] for trial_index in range(3)]
    assert mock_cluster.get_calls("python") == [[*MAIN_ARGS, "trials", CONFIG_FLAG], *tasks]
    assert mock_cluster.get_calls("scontrol") == [["requeue", "7_1"]]


def test_invalid_config_submits_no_array(mock_cluster):
    mock_cluster.set_side_effects("trials", "exit 1")
    mock_cluster.run_script("slurm.sh", "run", "--python=python", "--array", *JOB_ARGS, expected_status=1)
    assert not mock_cluster.get_calls("sbatch")


@pytest.mark.parametrize(
    ("srun_side_effect", "restart_count", "expected_status", "expected_scontrol_calls"),
    [
        ("exit 143", 9, 143, [["requeue", "7"]]),
        ("exit 143", 10, 143, []),
        ("exit 1", 0, 1, []),
        ("kill $PPID; exit 143", 0, 143, []),  # scancel signals the batch script too
    ],
)
def test_job_is_requeued_only_at_time_limit(
    mock_cluster, srun_side_effect, restart_count, expected_status, expected_scontrol_calls
):
    mock_cluster.environment["SLURM_RESTART_COUNT"] = str(restart_count)
    mock_cluster.set_side_effects("srun", srun_side_effect)
    mock_cluster.run_script("slurm.sh", "run", *JOB_ARGS, expected_status=expected_status)
    assert mock_cluster.get_calls("scontrol") == expected_scontrol_calls
