"""The state of one seed of one trial, and its conversion to and from a checkpoint."""

import contextlib
import dataclasses
import time
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from flax import serialization
from ml_collections import ConfigDict

from noisy_sed.config.sweeps import DEFAULT_TRIAL_NAME
from noisy_sed.data.dataset import Dataset
from noisy_sed.errors import InputError, SeedError
from noisy_sed.methods.base import Method, State
from noisy_sed.methods.registry import create_methods
from noisy_sed.models.classifier import InferenceState, Standardisation, Variables
from noisy_sed.runs.checkpoints import Checkpoint, Position
from noisy_sed.training.schedule import Schedule, ScheduleState
from noisy_sed.training.step import TrainState


@dataclasses.dataclass(frozen=True)
class SeedSpec:
    """A seed to train."""

    trial: str
    seed: int
    config: ConfigDict

    def __str__(self) -> str:
        return f"seed {self.seed}" if self.trial == DEFAULT_TRIAL_NAME else f"{self.trial} seed {self.seed}"


class SlotState(NamedTuple):
    """The part of a seed's state that stays on the device while the seed occupies a slot."""

    train_state: TrainState
    best_variables: Variables  # of the epoch with the best validation score
    standardisation: Standardisation

    @property
    def inference_state(self) -> InferenceState:
        return InferenceState(self.train_state.variables, self.standardisation)


@dataclasses.dataclass
class ClipStatistics:
    """Each clip's log loss of its given label. Test clips are never observed."""

    losses: np.ndarray  # [epoch_count, clip_count]; NaN where the clip was not seen
    loss_sums: np.ndarray  # weighted, over the current epoch
    weight_sums: np.ndarray

    @classmethod
    def from_clip_count(cls, clip_count: int) -> Self:
        """Returns the statistics of `clip_count` clips before training."""
        return cls(np.zeros((0, clip_count), np.float16), *np.zeros((2, clip_count), np.float32))

    def add_patches(self, clip_indices: np.ndarray, losses: np.ndarray, weights: np.ndarray) -> None:
        """Adds `[patch_count]` arrays element by element, so that the sums do not depend on the size of a call."""
        np.add.at(self.loss_sums, clip_indices, weights * losses)
        np.add.at(self.weight_sums, clip_indices, weights)

    def end_epoch(self) -> None:
        """Appends the current epoch's means to `losses`, and resets the sums."""
        means = self.loss_sums / np.where(self.weight_sums > 0, self.weight_sums, np.nan)
        self.losses = np.concatenate([self.losses, np.minimum(means, np.finfo(np.float16).max)[None]], dtype=np.float16)
        self.loss_sums[:] = self.weight_sums[:] = 0


@dataclasses.dataclass
class EpochStatistics:
    """The steps of one epoch so far."""

    losses: np.ndarray  # [step_count, batch]
    keep_mask: np.ndarray
    train_seconds: float = 0.0
    compile_seconds: float = 0.0

    @classmethod
    def from_batch_size(cls, batch_size: int) -> Self:
        """Returns the statistics of an epoch with `batch_size` before its first step."""
        return cls(np.zeros((0, batch_size), np.float32), np.zeros((0, batch_size), bool))

    def add_steps(self, losses: np.ndarray, keep_mask: np.ndarray) -> None:
        """Appends arrays of shape `[step_count, batch]`."""
        self.losses, self.keep_mask = np.concatenate([self.losses, losses]), np.concatenate([self.keep_mask, keep_mask])

    @property
    def mean_loss(self) -> float:
        return float(self.losses[self.keep_mask].sum(dtype=float) / max(self.keep_mask.sum(), 1))


class SeedState:
    """The host's part of the state of the seed `spec`, initially before its first step.

    Attributes:
      methods: Every registered method, by name.
      enabled_methods: Those that its trial enables.
      failure: Why the seed cannot continue, or empty.
    """

    def __init__(self, spec: SeedSpec, dataset: Dataset, batch_size: int, compiled_methods: Collection[str]) -> None:
        self.spec, self.methods, self.failure = spec, create_methods(spec.config), ""
        self._dataset = dataset
        self.enabled_methods = {name: method for name, method in self.methods.items() if method.is_enabled()}
        for name in compiled_methods:
            self.methods[name].prepare(dataset)
        self.method_states = {name: self.methods[name].init_state(dataset.clip_count) for name in compiled_methods}
        self.schedule = Schedule.from_config(spec.config, self.enabled_methods.values())
        self.schedule_state = ScheduleState(0, spec.config.train.learning_rate)
        self.history: list[dict[str, Any]] = []
        self.clip_statistics = ClipStatistics.from_clip_count(dataset.clip_count)
        self.current_epoch = EpochStatistics.from_batch_size(batch_size)
        self.previous_epoch = EpochStatistics.from_batch_size(batch_size)

    @property
    def epoch(self) -> int:
        """The number of completed epochs."""
        return self.schedule_state.epoch

    @property
    def position(self) -> Position:
        return self.epoch, len(self.current_epoch.losses)

    @property
    def is_finished(self) -> bool:
        return self.schedule.is_finished(self.schedule_state)

    @property
    def active_methods(self) -> dict[str, Method]:
        """The methods that apply in the current epoch."""
        return {name: method for name, method in self.enabled_methods.items() if method.is_active(self.epoch)}

    def create_clip_states(self) -> dict[str, State]:
        """Returns the initial clip state of every compiled method, by name."""
        clip_count = self._dataset.clip_count
        states = {name: self.methods[name].init_clip_state(clip_count) for name in self.method_states}
        for name, state in states.items():
            for key, values in state.items():
                if np.shape(values)[:1] != (clip_count,):
                    raise InputError(
                        f"Expected clip state {name}.{key} to have {clip_count} rows, got shape {np.shape(values)}. "
                        "Pass other arrays through get_hyperparameters."
                    )
        return states

    def compute_clip_mask(self) -> np.ndarray:
        """Returns the training clips that every active method keeps. Raises a `SeedError` if there are none."""
        clip_mask = self._dataset.splits == "train"
        for name, method in self.active_methods.items():
            if (mask := method.get_clip_mask(self.method_states[name])) is None:
                continue
            if (mask := np.asarray(mask)).shape != clip_mask.shape or mask.dtype != bool:
                raise InputError(
                    f"Expected the clip mask of {name} to be boolean of shape {clip_mask.shape}, "
                    f"got {mask.dtype} of shape {mask.shape}."
                )
            if not (clip_mask := clip_mask & mask).any():
                raise SeedError(f"The method {name} leaves no training clip in epoch {self.epoch + 1}.")
        return clip_mask

    def check_finite(self, values: np.ndarray, subject: str) -> None:
        """Raises a `SeedError` about `subject` if `values` contain NaN or infinity."""
        if not np.isfinite(values).all():
            raise SeedError(
                f"Training diverged: {subject} became NaN or infinite in epoch {self.epoch + (not self.is_finished)}. "
                "Earlier epochs are saved. Try a lower config.train.learning_rate."
            )

    @contextlib.contextmanager
    def record_failure(self) -> Iterator[None]:
        """Stores a `SeedError` from the block as `failure`, so that the other seeds continue."""
        try:
            yield
        except SeedError as error:
            self.failure = str(error)

    def end_epoch(self, validation_score: float, **details: Any) -> bool:
        """Appends a row with `details` to `history`, and returns whether `validation_score` is the best so far."""
        statistics = self.current_epoch
        method_metrics: dict[str, Any] = {}
        for method in self.methods.values():
            method_metrics.update(method.metric_defaults)
        for name, method in self.active_methods.items():
            metrics = method.compute_metrics(self.method_states[name], statistics.keep_mask)
            for key, value in metrics.items():
                method_metrics[key] = np.asarray(value).item() if np.isfinite(value) else None  # JSON has no NaN
        is_best = all(100 * validation_score > row["validation_accuracy"] for row in self.history)
        row = {
            "trial": self.spec.trial,
            "seed": self.spec.seed,
            "epoch": self.epoch + 1,
            "train_loss": statistics.mean_loss,
            "train_patches": statistics.losses.size,
            "train_seconds": statistics.train_seconds,
            "compile_seconds": statistics.compile_seconds,
            "validation_accuracy": 100 * validation_score,
            "learning_rate": self.schedule_state.learning_rate,
            **details,
            "finished_at": time.time(),
        }
        self.history.append(row | {key: value for key, value in method_metrics.items() if key not in row})
        self.schedule_state = self.schedule.advance_epoch(self.schedule_state, validation_score)
        self.current_epoch = EpochStatistics.from_batch_size(statistics.losses.shape[1])
        self.previous_epoch = statistics
        self.clip_statistics.end_epoch()
        return is_best

    def create_checkpoint(self, slot_state: SlotState) -> Checkpoint:
        """Returns this state and the downloaded `slot_state` as a checkpoint, which aliases their arrays."""
        return Checkpoint(
            train_state=serialization.to_state_dict(slot_state.train_state),
            best_variables=slot_state.best_variables,
            standardisation=slot_state.standardisation._asdict(),
            schedule_state=vars(self.schedule_state),
            history=self.history,
            clip_statistics=vars(self.clip_statistics),
            current_epoch=vars(self.current_epoch),
            previous_epoch=vars(self.previous_epoch),
            method_states={name: self.method_states[name] for name in self.enabled_methods},
        )

    def restore_checkpoint(self, checkpoint: Checkpoint, initial: SlotState) -> SlotState:
        """Loads `checkpoint` into this state, and returns its slot state, which has the structure of `initial`."""
        self.schedule_state, self.history = ScheduleState(**checkpoint.schedule_state), checkpoint.history
        self.current_epoch = EpochStatistics(**checkpoint.current_epoch)
        self.previous_epoch = EpochStatistics(**checkpoint.previous_epoch)
        # Copied, since decoded arrays are read-only.
        self.clip_statistics = ClipStatistics(**jax.tree.map(np.array, checkpoint.clip_statistics))
        for name in self.enabled_methods.keys() & checkpoint.method_states.keys():
            self.method_states[name] = jax.tree.map(np.array, checkpoint.method_states[name])
        # The compiled step may contain other methods than before, if the sweep has changed.
        state_dict = {
            field: {name: checkpoint.train_state[field].get(name, value) for name, value in values.items()}
            for field, values in serialization.to_state_dict(initial.train_state).items()
        }
        train_state = serialization.from_state_dict(initial.train_state, state_dict)
        return SlotState(train_state, checkpoint.best_variables, Standardisation(**checkpoint.standardisation))
