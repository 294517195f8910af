"""Label correction: trains on each clip's label posterior instead of its given label."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from noisy_sed.data.dataset import Dataset
from noisy_sed.label_quality.posterior import LabelPosterior
from noisy_sed.methods.base import Batch, EpochContext, Method, State, Values
from noisy_sed.methods.smoothing import compute_smoothing_arguments, smooth_labels
from noisy_sed.settings import Setting


class LabelCorrection(Method):
    """Its state has the fields of `LabelPosterior`, for every clip."""

    settings = {
        "rounds": Setting(0, "Number of label quality estimates; 0 disables label correction", at_least=0, at_most=1000)
    }
    metric_defaults = {"doubted_clips": 0}

    def is_enabled(self) -> bool:
        return self.options.rounds > 0

    def get_stage_epochs(self) -> Sequence[int]:
        """The first round precedes training, and the last leaves at least a third of the epochs."""
        round_count = self.options.rounds
        return [2 * self.config.train.max_epochs * index // (3 * round_count) for index in range(round_count)]

    def prepare(self, dataset: Dataset) -> None:
        super().prepare(dataset)
        self._smoothing = compute_smoothing_arguments(self.config.smoothing, dataset)

    def init_state(self, clip_count: int) -> State:
        return LabelPosterior.from_clean_labels(clip_count)._asdict()

    def begin_epoch(self, state: State, context: EpochContext) -> State:
        if context.epoch not in self.get_stage_epochs():
            return state
        estimator = self.dataset.label_quality_estimator
        if not (context.epoch and estimator.uses_model_embeddings):
            return estimator.initial_posterior._asdict()
        patch_indices = np.flatnonzero((self.dataset.splits != "test")[self.dataset.patches.clip_indices])
        return estimator.estimate_posterior(context.evaluate(patch_indices, with_embeddings=True).embeddings)._asdict()

    def get_hyperparameters(self, state: State) -> Values:
        return {"posterior": LabelPosterior(**state), "smoothing": self._smoothing}

    def compute_metrics(self, state: State, keep_mask: np.ndarray) -> dict[str, Any]:
        return {"doubted_clips": int(np.sum(state["error_probabilities"][self.dataset.splits == "train"] >= 0.5))}

    @staticmethod
    def transform_batch(key: jax.Array, batch: Batch, values: Values) -> Batch:
        posterior, class_count = values["posterior"].select_rows(batch.clip_indices), batch.targets.shape[1]
        error, alternative = posterior.error_probabilities[:, None], posterior.alternative_probabilities[:, None]
        # The given label's target has been smoothed already, and the alternative class gets the same treatment.
        alternative_targets = jax.nn.one_hot(posterior.alternative_classes, class_count)
        targets = (1 - error) * batch.targets + alternative * smooth_labels(alternative_targets, **values["smoothing"])
        # The remaining probability is uniform, which trains the model to be uncertain on out-of-distribution clips.
        return batch._replace(targets=targets + (error - alternative) / class_count)
