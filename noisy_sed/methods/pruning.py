"""Pruning: clips with the largest losses leave the training set (Fonseca et al. 2019, sections 2.3 and 4.4)."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from noisy_sed.data.dataset import Dataset
from noisy_sed.errors import SeedError
from noisy_sed.methods import selection
from noisy_sed.methods.base import ClipTable, EpochContext, State
from noisy_sed.methods.losses import cce_loss, lq_loss
from noisy_sed.settings import Setting


def clip_means(values: ArrayLike, clip_ids: ArrayLike, num_clips: int) -> jax.Array:
    """Averages `values` over the patches of each clip.

    Args:
      values: Shape `[patch_count]`.
      clip_ids: Each patch's clip index, shape `[patch_count]`.
      num_clips: The number of clips.

    Returns:
      Shape `[num_clips]`, with 0 for a clip without patches.
    """
    patch_counts = jnp.bincount(clip_ids, length=num_clips)
    return jax.ops.segment_sum(values, clip_ids, num_clips) / jnp.maximum(patch_counts, 1)


def prune(
    patch_losses: ArrayLike,
    clip_ids: ArrayLike,
    active: jax.Array,
    *,
    m: ArrayLike = 1.0,
    percentile: ArrayLike = 100.0,
) -> tuple[jax.Array, jax.Array]:
    """Drops the active clips whose mean loss is above the threshold. Clips that equal the threshold stay.

    Args:
      patch_losses: Shape `[patch_count]`. Lq saturates at 1 / q once p^q is below 1e-7; to rank those, pass `-p^q`.
      clip_ids: Each patch's clip index, shape `[patch_count]`.
      active: The clips that are still in the training set, shape `[clip_count]`.
      m: As in `loss_threshold`.
      percentile: As in `loss_threshold`.

    Returns:
      The new mask of active clips, and each clip's mean loss, both of shape `[clip_count]`.
    """
    clip_losses = clip_means(patch_losses, clip_ids, len(active))
    return selection.keep_mask(clip_losses, m=m, percentile=percentile, where=active), clip_losses


@jax.jit
def prune_by_lq_loss(
    logits: jax.Array,
    labels: jax.Array,
    clip_indices: jax.Array,
    active_mask: jax.Array,
    q: ArrayLike,
    m: ArrayLike,
    percentile: ArrayLike,
) -> tuple[jax.Array, jax.Array]:
    """Applies `prune` to the Lq loss of `[patch_count, class_count]` logits and `[patch_count]` class indices."""
    targets = jax.nn.one_hot(labels, logits.shape[1])
    below_max_mask, clip_losses = prune(lq_loss(logits, targets, q), clip_indices, active_mask, m=m)
    # In float32, Lq is exactly 1 / q for every confidently wrong clip, and a tie at the percentile would prune none
    # of them. -p^q has the same order, and keeps its precision there.
    unsaturated_losses = -jnp.exp(q * -cce_loss(logits, targets))
    return below_max_mask & prune(unsaturated_losses, clip_indices, active_mask, percentile=percentile)[0], clip_losses


class Pruning(selection.ThresholdMethod):
    """Its state has each clip's `pruned_after` epoch, or -1, and its `loss` in the last round that it took part in."""

    settings = selection.create_threshold_settings("pruning clips from the training set", 15, 97.0) | {
        "rounds": Setting(1, "Number of pruning rounds", at_least=1, at_most=1000),
        "every_epochs": Setting(5, "Epochs from one round to the next", at_least=1),
    }
    metric_defaults = {"pruned_clips": 0}
    resets_plateau = True

    def get_stage_epochs(self) -> Sequence[int]:
        start_epoch, interval = self.options.start_epoch, self.options.every_epochs
        return range(start_epoch, start_epoch + self.options.rounds * interval, interval)

    def get_used_loss_keys(self) -> Sequence[str]:
        return ("loss.q",) if self.options.q is None else ()

    def prepare(self, dataset: Dataset) -> None:
        super().prepare(dataset)
        self._patch_indices = dataset.find_regular_patches("train")
        # Compiles now, so that no later epoch waits for it.
        logits = np.zeros((len(self._patch_indices), dataset.class_count), np.float32)
        self._prune_clips(logits, dataset.splits == "train")

    def init_state(self, clip_count: int) -> State:
        return {"pruned_after": np.full(clip_count, -1, np.int32), "loss": np.full(clip_count, np.nan, np.float32)}

    def begin_epoch(self, state: State, context: EpochContext) -> State:
        if context.epoch not in self.get_stage_epochs():
            return state
        active_mask = (self.dataset.splits == "train") & self.get_clip_mask(state)
        keep_mask, clip_losses = self._prune_clips(context.evaluate(self._patch_indices).logits, active_mask)
        if not keep_mask.any():
            raise SeedError(f"config.prune.m={self.options.m} prunes every clip. Raise it, or prune by percentile.")
        return {
            "pruned_after": np.where(active_mask & ~keep_mask, context.epoch, state["pruned_after"]),
            "loss": np.where(active_mask, clip_losses, state["loss"]),
        }

    def get_clip_mask(self, state: State) -> np.ndarray:
        return state["pruned_after"] < 0

    def compute_metrics(self, state: State, keep_mask: np.ndarray) -> dict[str, Any]:
        return {"pruned_clips": int(np.sum(~self.get_clip_mask(state)))}

    @staticmethod
    def get_clip_tables(state: State) -> dict[str, ClipTable]:
        """Returns the pruned clips, by round and then by descending loss."""
        epochs, losses = state["pruned_after"], state["loss"]
        indices = np.lexsort([-losses, epochs])[np.sum(epochs < 0) :]
        return {"pruned": ClipTable(indices, {"after_epoch": epochs[indices], "loss": losses[indices]})}

    def _prune_clips(self, logits: np.ndarray, active_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        clip_indices = self.dataset.patches.clip_indices[self._patch_indices]
        labels, q = self.dataset.labels[clip_indices], np.float32(self.options.q or self.config.loss.q)
        candidate_mask = active_mask & ~self.dataset.verified_mask  # these alone set the threshold
        keep_mask, clip_losses = jax.device_get(
            prune_by_lq_loss(logits, labels, clip_indices, candidate_mask, q, **self.get_thresholds())
        )
        return np.where(candidate_mask, keep_mask, active_mask), clip_losses
