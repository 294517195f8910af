import pytest

from noisy_sed.methods.registry import create_enabled_methods
from noisy_sed.training.schedule import Schedule, ScheduleState
from tests.training.helpers import create_config


def list_learning_rates(get_score, changes=None):
    """Returns each epoch's learning rate, starting at 1, given `get_score(epoch)` and `changes` to the defaults."""
    config = create_config(changes or {})
    schedule = Schedule.from_config(config, create_enabled_methods(config).values())
    state, learning_rates = ScheduleState(0, 1.0), []
    while not schedule.is_finished(state):
        learning_rates.append(state.learning_rate)
        state = schedule.advance_epoch(state, get_score(state.epoch))
    return learning_rates


def test_constant_score_halves_rate_every_5_epochs_and_stops_after_15():
    assert list_learning_rates(lambda epoch: 0.5) == [1] * 6 + [0.5] * 5 + [0.25] * 5


def test_improvement_below_stop_gain_keeps_rate_but_stops_early():
    assert list_learning_rates(lambda epoch: epoch * 1e-5) == [1] * 16


def test_improvement_above_stop_gain_trains_for_max_epochs():
    assert list_learning_rates(lambda epoch: epoch / 100) == [1] * 100


@pytest.mark.parametrize(
    "changes",
    [{"mixup.alpha": 0.3, "mixup.warmup_epochs": 9}, {"prune.threshold": "max", "prune.start_epoch": 9}],
    ids=["mixup", "prune"],
)
def test_mixup_and_pruning_reset_plateau_and_delay_early_stopping(changes):
    learning_rates = list_learning_rates(lambda epoch: 0.9 if epoch < 9 else 0.5, changes)
    assert learning_rates == [1] * 6 + [0.5] * 9 + [0.25] * 5 + [0.125] * 5


def test_discarding_delays_early_stopping_without_resetting_plateau():
    learning_rates = list_learning_rates(lambda epoch: 0.5, {"discard.threshold": "max", "discard.start_epoch": 9})
    assert learning_rates == [1] * 6 + [0.5] * 5 + [0.25] * 5 + [0.125] * 5 + [0.0625] * 4


def test_early_stopping_counts_from_last_pruning_round():
    changes = {"prune.threshold": "max", "prune.start_epoch": 5, "prune.rounds": 2, "prune.every_epochs": 25}
    assert len(list_learning_rates(lambda epoch: 0.5, changes)) == 46
