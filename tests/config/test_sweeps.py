from pathlib import Path

import pytest

from noisy_sed.config import sweeps, train_defaults
from noisy_sed.config.loading import ConfigFile
from noisy_sed.config.train import create_schema, find_ineffective_settings
from noisy_sed.errors import InputError
from noisy_sed.main import main

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"


def load_trials(file_name):
    config_file = ConfigFile(CONFIG_DIRECTORY / file_name)
    return sweeps.expand_sweep(config_file.load_config(create_schema), config_file.load_sweep())


def test_table_sweeps_have_published_accuracies_and_match_single_trial_configs():
    table_1, table_2 = load_trials("table1.py"), load_trials("table2.py")
    assert [trial.paper[0] for trial in table_1] == [66.5, 66.8, 67.1, 68.1, 67.1, 66.6, 68.4]
    assert [trial.paper[0] for trial in table_2] == [66.5, 68.4, 68.8, 69.0, 67.9, 69.2, 69.8, 70.2]
    trials_by_config_name = {trial.name: trial for trial in table_2} | {
        "baseline_lsr_grouped": table_1[3],
        "baseline_mixup_warmup": table_1[6],
    }
    for name, trial in trials_by_config_name.items():
        config_file = ConfigFile(CONFIG_DIRECTORY / f"{name}.py")
        assert trial.config == config_file.load_config(create_schema, {"seeds": "0,1,2,3,4,5,6"})
    assert [len(sweeps.group_by_compilation(table)) for table in (table_1, table_2)] == [1, 2]


@pytest.mark.parametrize(
    ("name", "trial_count"), [("smoothing", 11), ("mixup", 25), ("lq", 10), ("discard", 50), ("prune", 32)]
)
def test_grid_expands_to_distinct_trials_without_ineffective_settings(name, trial_count):
    trials = load_trials(f"grid_{name}.py")
    assert len({trial.config.to_json() for trial in trials}) == len(trials) == trial_count
    assert not [message for trial in trials for message in find_ineffective_settings(trial.config)]


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ([], "no trials"),
        ([{}, {"loss.qq": 0.5}], r"Row 1 .* Did you mean config\.loss\.q"),
        ([{"loss.q": 2}], "Row 0 .* at most 1"),
        ([{"name": "../up"}], "cannot name a trial"),
        ([{"name": "7"}], "cannot name a trial"),
        ([{"name": "a", "loss.q": 0.1}, {"name": "A"}], 'need a unique "name"'),
        ([{"paper": 66.5}], "an accuracy and its interval"),
        (["loss.q"], "must be a dict"),
    ],
)
def test_invalid_sweep_raises_input_error(sweep, message):
    with pytest.raises(InputError, match=message):
        sweeps.expand_sweep(train_defaults(), sweep)


def test_fixed_key_overrides_sweep_merges_rows_and_removes_published_accuracy():
    grid = [{"loss.q": q, "mixup.alpha": alpha, "paper": (1, 2)} for q in (0.3, 0.5) for alpha in (0.1, 1.0)]
    trials = sweeps.expand_sweep(train_defaults(), grid, fixed_keys=["loss.q"])
    assert [(trial.name, trial.config.loss.q, trial.paper) for trial in trials] == [
        ("mixup.alpha=0.1", 0.7, None),
        ("mixup.alpha=1.0", 0.7, None),
    ]


def test_trials_command_lists_trial_names(capsys):
    assert main(["trials", "--config=configs/table2.py"]) == 0
    assert capsys.readouterr().out.split()[::7] == ["baseline_cce", "dense_lq_prune"]


def test_out_of_range_trial_index_fails_and_lists_valid_trials(capsys):
    assert main(["--config=configs/table2.py", "--trial=8"]) == 1
    assert "7  dense_lq_prune" in capsys.readouterr().err
