"""Label smoothing (Fonseca et al. 2019, sections 2.1 and 4.1)."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from noisy_sed.clips import Source
from noisy_sed.data.dataset import Dataset
from noisy_sed.errors import InputError, format_item_list
from noisy_sed.methods.base import Batch, Method, State, UnsupportedSourceError, Values
from noisy_sed.settings import Setting


def smooth_labels(targets: ArrayLike, eps: ArrayLike, prior: ArrayLike | None = None) -> jax.Array:
    """Computes `(1 - eps) y + eps u`.

    Args:
      targets: Distributions y, shape `[..., class_count]`.
      eps: A scalar, or one value per labelled class, shape `[class_count]`.
      prior: The distribution u, shape `[class_count]`; uniform by default.

    Returns:
      float32 distributions shaped like `targets`.
    """
    targets = jnp.asarray(targets, jnp.float32)
    moved_mass = targets * eps
    return (
        targets - moved_mass + moved_mass.sum(-1, keepdims=True) * (1 / targets.shape[-1] if prior is None else prior)
    )


def grouped_eps(is_low_noise: ArrayLike, eps: ArrayLike, delta: ArrayLike) -> jax.Array:
    """Returns `eps - delta` where the `[class_count]` mask `is_low_noise` is True, and `eps + delta` elsewhere."""
    return jnp.where(is_low_noise, -1, 1) * delta + eps


def compute_smoothing_arguments(options: ConfigDict, dataset: Dataset) -> dict[str, np.ndarray]:
    """Returns `eps` and `prior` of `smooth_labels`, each of shape `[class_count]`, for the `smoothing` options."""
    low_noise_classes = options.low_noise_classes or dataset.source.low_noise_classes
    low_noise_mask = np.array([name in low_noise_classes for name in dataset.task.classes])
    if options.delta:
        eps = np.asarray(grouped_eps(low_noise_mask, options.eps, options.delta))
    else:
        eps = np.full(dataset.class_count, options.class_eps or options.eps)
    counts = np.ones(dataset.class_count, int)
    if options.prior == "patches":
        labels = dataset.labels[dataset.patches.clip_indices[dataset.find_regular_patches("train")]]
        counts = np.bincount(labels, minlength=dataset.class_count)
    return {"eps": eps.astype(np.float32), "prior": (counts / counts.sum()).astype(np.float32)}


class LabelSmoothing(Method):
    """Label smoothing with one eps, one per class, or one per noise group."""

    settings = {
        "eps": Setting(0.0, "Probability mass that is redistributed; 0 disables smoothing", at_least=0, below=1),
        "delta": Setting(0.0, "Subtracted from eps for low-noise classes, added for others", above=-1, below=1),
        "low_noise_classes": Setting((), "By default those of FSDnoisy18k or of the demo", value_type=str),
        "class_eps": Setting(
            (), "Replaces eps: one value per class, in sorted order", at_least=0, below=1, value_type=float
        ),
        "prior": Setting("uniform", "Uniform, or the classes' fractions of patches", ("uniform", "patches")),
    }

    def is_enabled(self) -> bool:
        return bool(self.options.eps or self.options.class_eps)

    def find_config_errors(self) -> Iterator[str]:
        eps, delta = self.options.eps, self.options.delta
        if self.options.class_eps and (eps or delta):
            yield "config.smoothing.class_eps replaces smoothing.eps and smoothing.delta: set those to 0."
        if not abs(delta) <= eps < 1 - abs(delta):
            yield f"config.smoothing.eps +/- smoothing.delta must be at least 0 and below 1, got {eps} +/- {delta}."

    def find_unmet_requirements(self) -> dict[str, str]:
        return {} if self.options.delta else {"low_noise_classes": "config.smoothing.delta"}

    def check_source(self, source: Source, classes: Sequence[str]) -> None:
        options, class_list = self.options, format_item_list(classes)
        if options.class_eps and len(options.class_eps) != len(classes):
            raise InputError(
                f"config.smoothing.class_eps has {len(options.class_eps)} values, but needs one for each of these "
                f"{len(classes)} classes, in this order:{class_list}"
            )
        low_noise_classes = options.low_noise_classes or (source.low_noise_classes if options.delta else ())
        if unknown_classes := [name for name in low_noise_classes if name not in classes]:
            raise InputError(
                f"config.smoothing.low_noise_classes names {', '.join(map(repr, unknown_classes))}, "
                f"but the data's classes are:{class_list}"
            )
        if options.delta and not low_noise_classes:
            raise UnsupportedSourceError(
                f"Grouped smoothing needs config.smoothing.low_noise_classes, from:{class_list}",
                key="smoothing.delta",
                reason="it needs config.smoothing.low_noise_classes, which this data does not define.",
            )

    def prepare(self, dataset: Dataset) -> None:
        super().prepare(dataset)
        self._arguments = compute_smoothing_arguments(self.options, dataset)

    def get_hyperparameters(self, state: State) -> Values:
        return self._arguments

    @staticmethod
    def transform_batch(key: jax.Array, batch: Batch, values: Values) -> Batch:
        return batch._replace(targets=smooth_labels(batch.targets, **values))
