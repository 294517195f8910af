"""The learning rate schedule and early stopping. An epoch number is a count of completed epochs."""

import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import Self

from ml_collections import ConfigDict

from noisy_sed.methods.base import Method


@dataclasses.dataclass(frozen=True)
class ScheduleState:
    """The best validation scores for the plateau rule and for early stopping, and the epochs since each."""

    epoch: int
    learning_rate: float
    plateau_best: float = -1.0
    plateau_wait: int = 0
    stop_best: float = -1.0
    stop_wait: int = 0


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The `train` keys of the same names, and what the enabled methods add."""

    max_epochs: int
    plateau_epochs: int
    stop_epochs: int
    stop_gain: float
    last_stage_epoch: int = 0  # early stopping counts from here
    plateau_reset_epochs: Collection[int] = ()
    cosine_peak: float | None = None  # the initial learning rate of a cosine schedule, which ignores validation

    @classmethod
    def from_config(cls, config: ConfigDict, methods: Iterable[Method]) -> Self:
        """Returns the schedule of `config`, whose enabled methods are `methods`."""
        train = config.train
        stages = [(epoch, method.resets_plateau) for method in methods for epoch in method.get_stage_epochs()]
        return cls(
            train.max_epochs,
            train.plateau_epochs,
            train.stop_epochs,
            train.stop_gain,
            last_stage_epoch=max((epoch for epoch, _ in stages), default=0),
            plateau_reset_epochs={epoch for epoch, resets_plateau in stages if resets_plateau},
            cosine_peak=train.learning_rate if train.schedule == "cosine" else None,
        )

    def is_finished(self, state: ScheduleState) -> bool:
        """Returns whether training ends at `state`."""
        return state.epoch >= self.max_epochs or state.stop_wait >= self.stop_epochs

    def advance_epoch(self, state: ScheduleState, score: float) -> ScheduleState:
        """Returns `state` after one more epoch, which reached the validation `score` in [0, 1]."""
        next_epoch = state.epoch + 1
        if self.cosine_peak:
            fraction = (1 + math.cos(math.pi * next_epoch / self.max_epochs)) / 2
            return ScheduleState(next_epoch, self.cosine_peak * fraction)
        epoch, learning_rate, plateau_best, plateau_wait, stop_best, stop_wait = dataclasses.astuple(state)
        plateau_best, plateau_wait = (score, 0) if score > plateau_best else (plateau_best, plateau_wait + 1)
        if plateau_wait >= self.plateau_epochs:
            learning_rate, plateau_wait = learning_rate / 2, 0
        if epoch >= self.last_stage_epoch:
            stop_best, stop_wait = (score, 0) if score > stop_best + self.stop_gain else (stop_best, stop_wait + 1)
        if next_epoch in self.plateau_reset_epochs:
            plateau_best, plateau_wait = -1.0, 0
        return ScheduleState(next_epoch, learning_rate, plateau_best, plateau_wait, stop_best, stop_wait)
