import pytest

from noisy_sed.config import train_defaults
from noisy_sed.config.train import find_ineffective_settings


def list_warnings(changes):
    config = train_defaults()
    config.update_from_flattened_dict(changes)
    return list(find_ineffective_settings(config))


def test_defaults_have_no_ineffective_settings():
    assert list_warnings({}) == []


@pytest.mark.parametrize(("key", "value"), [("prune.q", 0.5), ("prune.rounds", 3), ("prune.every_epochs", 2)])
def test_pruning_setting_is_ineffective_only_while_pruning_is_disabled(key, value):
    (warning,) = list_warnings({key: value})
    assert warning.startswith(f"config.{key} has no effect without ")
    assert list_warnings({"prune.threshold": "percentile", "prune.rounds": 2, key: value}) == []
