"""The interface between a noisy-label method and the training loop."""

from __future__ import annotations

import abc
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from noisy_sed.clips import Source
from noisy_sed.data.dataset import Dataset
from noisy_sed.data.patches import PatchOutputs
from noisy_sed.data.sampling import BatchPlan
from noisy_sed.errors import InputError
from noisy_sed.settings import Setting

State = dict[str, np.ndarray]
Values = dict[str, Any]


class Batch(NamedTuple):
    """A batch inside the compiled step."""

    inputs: jax.Array  # standardised, [batch, frames, size, 1]
    targets: jax.Array  # [batch, class_count]
    labels: jax.Array  # the given labels, [batch]
    clip_indices: jax.Array  # [batch]
    weights: jax.Array  # of each example relative to its partner, [batch]
    partner: Batch | None = None  # the examples to mix with, if a method has `uses_partners`


class EpochContext(NamedTuple):
    """The argument of `Method.begin_epoch`."""

    epoch: int  # the number of completed epochs
    # evaluate(patch_indices, with_embeddings=False) runs the current weights on sorted indices into dataset.patches.
    evaluate: Callable[..., PatchOutputs]


class ClipTable(NamedTuple):
    """Clips that a method reports, in order, with one value per clip in each column."""

    clip_indices: np.ndarray
    columns: dict[str, np.ndarray]


class UnsupportedSourceError(InputError):
    """The data lacks what the config `key` needs. A sweep skips a row that sets that key."""

    def __init__(self, message: str, key: str, reason: str) -> None:
        super().__init__(message)
        self.key, self.reason = key, reason


class Method(abc.ABC):
    """A noisy-label method. A subclass declares `settings`, implements `is_enabled`, and overrides the hooks it needs.

    An enabled method is *active* from its first stage epoch. The hooks that change training have an effect only
    while it is active, so they need not check.

    Attributes:
      settings: The keys of its config section. The first is the one that enables it.
      metric_defaults: Its columns in `metrics.jsonl`, with their values while it is not active.
      metric_group: The prefix of its TensorBoard tags.
      resets_plateau: Whether the plateau schedule restarts at each stage epoch.
      uses_partners: Whether `plan_epoch` adds partners.
      options: Its config section.
      dataset: The data set, from `prepare` onwards.
    """

    settings: ClassVar[Mapping[str, Setting]] = {}
    metric_defaults: ClassVar[Mapping[str, Any]] = {}
    metric_group: ClassVar[str] = "methods"
    resets_plateau: ClassVar[bool] = False
    uses_partners: ClassVar[bool] = False
    dataset: Dataset

    def __init__(self, name: str, config: ConfigDict) -> None:
        self.name, self.config, self.options = name, config, config[name]

    # Configuration.

    @abc.abstractmethod
    def is_enabled(self) -> bool:
        """Returns whether `options` switch the method on."""

    def get_stage_epochs(self) -> Sequence[int]:
        """Returns the numbers of completed epochs at which it starts or acts. Early stopping waits for the last."""
        return (0,)

    def is_active(self, epoch: int) -> bool:
        """Returns whether it applies after `epoch` completed epochs."""
        return self.is_enabled() and epoch >= min(self.get_stage_epochs(), default=0)

    def find_config_errors(self) -> Iterator[str]:
        """Yields a message for each combination of settings that is invalid. Also runs if disabled."""
        return iter(())

    def find_unmet_requirements(self) -> dict[str, str]:
        """Returns each of its keys that has no effect under the other settings, with the setting that it needs."""
        return {}

    def get_used_loss_keys(self) -> Sequence[str]:
        """Returns the `loss` keys that it reads, which therefore have an effect under any loss."""
        return ()

    def check_source(self, source: Source, classes: Sequence[str]) -> None:
        """Raises an `InputError` if the settings do not fit `source` and its `classes`. Also runs if disabled."""

    @classmethod
    def get_random_stream(cls, name: str) -> int:
        """Returns the number that is folded into the step's key for the method registered as `name`."""
        return 16 + zlib.crc32(name.encode()) // 2

    # On the host, for each seed. `state` is saved in checkpoints.

    def prepare(self, dataset: Dataset) -> None:
        """Receives `dataset`, before any of the hooks below."""
        self.dataset = dataset

    def init_state(self, clip_count: int) -> State:
        """Returns the initial host state, for a data set of `clip_count` clips."""
        return {}

    def init_clip_state(self, clip_count: int) -> State:
        """Returns arrays of shape `[clip_count, ...]` that stay on the device, for `update_clip_state`."""
        return {}

    def begin_epoch(self, state: State, context: EpochContext) -> State:
        """Returns the state for the epoch that starts, without mutating `state`. A `SeedError` fails the seed."""
        return state

    def get_clip_mask(self, state: State) -> np.ndarray | None:
        """Returns the clips to train on, shape `[clip_count]`, or None for all."""
        return None

    def plan_epoch(self, plan: BatchPlan, rng: np.random.Generator) -> BatchPlan:
        """Returns the epoch's batches, given the shuffled `plan` and a generator for this seed and epoch."""
        return plan

    def adjust_loss_settings(self, loss_settings: Values) -> Values:
        """Returns the `loss_settings`, such as `q`, to use while it is active."""
        return loss_settings

    def get_hyperparameters(self, state: State) -> Values:
        """Returns the `values` of the traced hooks for one epoch; by default its numeric settings.

        Their shapes must be the same in every epoch and trial, also where the method is disabled.
        """
        return convert_numeric_settings(self.settings, self.options)

    def record_steps(self, state: State, clip_indices: np.ndarray, keep_mask: np.ndarray) -> None:
        """Updates `state` in place after some steps. Both arrays have shape `[step_count, batch]`."""

    def compute_metrics(self, state: State, keep_mask: np.ndarray) -> dict[str, Any]:
        """Returns numbers for `metrics.jsonl`, given the epoch's `keep_mask` of shape `[step_count, batch]`."""
        return {}

    @staticmethod
    def get_clip_tables(state: State) -> dict[str, ClipTable]:
        """Returns tables by name, which are written as NAME.csv when the seed finishes."""
        return {}

    # In the compiled step. `values` has the hyperparameters, and the batch's rows of the clip state.

    @staticmethod
    def augment_features(key: jax.Array, features: jax.Array, values: Values) -> jax.Array:
        """Transforms `features` of shape `[batch, frames, size]`, before standardisation."""
        return features

    @staticmethod
    def transform_batch(key: jax.Array, batch: Batch, values: Values) -> Batch:
        """Transforms `batch.inputs` and `batch.targets`, and no other field. Partners get a separate call."""
        return batch

    @staticmethod
    def transform_losses(losses: jax.Array, logits: jax.Array, batch: Batch, values: Values) -> jax.Array:
        """Reweights, penalises or replaces `losses` of shape `[batch]`. `logits` are `[batch, class_count]`."""
        return losses

    @staticmethod
    def select_examples(losses: jax.Array, batch: Batch, values: Values) -> jax.Array | bool:
        """Returns the examples to average `losses` over, shape `[batch]`."""
        return True

    @staticmethod
    def update_clip_state(logits: jax.Array, batch: Batch, values: Values) -> Values:
        """Returns new rows of the clip state for `batch`, each `[batch, ...]`. One row per clip is kept."""
        return {}


def convert_numeric_settings(settings: Mapping[str, Setting], options: ConfigDict) -> Values:
    """Returns the `options` whose setting has a number or boolean as its default, as 32-bit scalars."""
    dtypes = {float: np.float32, int: np.int32, bool: np.bool_}
    return {
        key: dtypes[setting.item_type](options[key])
        for key, setting in settings.items()
        if isinstance(setting.default, int | float)
    }
