"""Discarding: each batch ignores the patches with the largest losses (Fonseca et al. 2019, section 2.3)."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from noisy_sed.methods import selection
from noisy_sed.methods.base import Batch, ClipTable, State, Values
from noisy_sed.methods.losses import LOSSES


class Discarding(selection.ThresholdMethod):
    """Its state counts each clip's patches that were seen and that were discarded."""

    settings = selection.create_threshold_settings("discarding patches from each batch", 10, 93.0)
    metric_defaults = {"discarded_patches": 0}

    def get_stage_epochs(self) -> Sequence[int]:
        return (self.options.start_epoch,)

    def find_config_errors(self) -> Iterator[str]:
        if self.options.q is not None and "q" not in LOSSES[self.config.loss.name].settings:
            yield f"config.discard.q needs an Lq loss, but config.loss.name is {self.config.loss.name!r}."

    def init_state(self, clip_count: int) -> State:
        return {name: np.zeros(clip_count, np.int32) for name in ("discarded_patches", "seen_patches")}

    def adjust_loss_settings(self, loss_settings: Values) -> Values:
        if self.options.q and "q" in loss_settings:  # a custom loss has none
            return loss_settings | {"q": np.float32(self.options.q)}
        return loss_settings

    def get_hyperparameters(self, state: State) -> Values:
        return self.get_thresholds() | {"verified_mask": self.dataset.verified_mask}

    def record_steps(self, state: State, clip_indices: np.ndarray, keep_mask: np.ndarray) -> None:
        np.add.at(state["seen_patches"], clip_indices, 1)
        np.add.at(state["discarded_patches"], clip_indices, ~keep_mask)

    def compute_metrics(self, state: State, keep_mask: np.ndarray) -> dict[str, Any]:
        return {"discarded_patches": int(np.sum(~keep_mask))}

    @staticmethod
    def get_clip_tables(state: State) -> dict[str, ClipTable]:
        """Returns the clips with discarded patches, by descending fraction."""
        discarded, seen = state["discarded_patches"], state["seen_patches"]
        indices = np.argsort(-discarded / np.maximum(seen, 1), kind="stable")[: np.count_nonzero(discarded)]
        return {
            "discarded": ClipTable(indices, {"discarded_patches": discarded[indices], "seen_patches": seen[indices]})
        }

    @staticmethod
    def select_examples(losses: jax.Array, batch: Batch, values: Values) -> jax.Array:
        # An example is exempt if a verified clip has any weight in it. The others alone set the threshold.
        exempt_mask = values["verified_mask"][batch.clip_indices]
        if (partner := batch.partner) is not None:
            exempt_mask |= values["verified_mask"][partner.clip_indices] & (partner.weights > 0)
        thresholds = {"m": values["m"], "percentile": values["percentile"]}
        return selection.keep_mask(losses, **thresholds, where=~exempt_mask) | exempt_mask
