"""Tasks: how labels become targets, and how logits become probabilities, predictions and metrics."""

import abc
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from noisy_sed.labels import encode_labels


class Task(abc.ABC):
    """The label structure of a data set with the given `classes`."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)

    @abc.abstractmethod
    def encode_labels(self, labels: Sequence[str]) -> np.ndarray:
        """Returns the clips' `labels` as an array with one row per clip."""

    @abc.abstractmethod
    def encode_targets(self, labels: jax.Array) -> jax.Array:
        """Returns the float32 targets of encoded `labels`, shape `[batch, class_count]`. Traceable."""

    @abc.abstractmethod
    def compute_label_losses(self, logits: Any, labels: Any) -> Any:
        """Returns the log loss of encoded `labels` under `logits`, shape `[batch]`. Takes NumPy arrays or tracers."""

    @abc.abstractmethod
    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Returns the probabilities of `logits`, both of shape `[..., class_count]`."""

    @abc.abstractmethod
    def decode_predictions(self, scores: np.ndarray) -> np.ndarray:
        """Returns the encoded labels that `scores` of shape `[..., class_count]` predict."""

    @abc.abstractmethod
    def compute_validation_score(self, logits: np.ndarray, labels: np.ndarray) -> float:
        """Returns the score in [0, 1] that drives the learning rate schedule. Higher is better."""

    @abc.abstractmethod
    def compute_metrics(self, probabilities: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        """Returns metrics in percent, as nested dicts, of `[clip_count, class_count]` probabilities."""


class SingleLabelTask(Task):
    """One class per clip: class indices, one-hot targets and a softmax."""

    def encode_labels(self, labels: Sequence[str]) -> np.ndarray:
        return encode_labels(labels, self.classes)

    def encode_targets(self, labels: jax.Array) -> jax.Array:
        return jax.nn.one_hot(labels, len(self.classes))

    def compute_label_losses(self, logits: Any, labels: Any) -> Any:
        if isinstance(logits, np.ndarray):  # JAX would compile for every number of rows
            return np.logaddexp.reduce(logits, 1) - logits[np.arange(len(labels)), labels]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1)[:, 0]

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))  # SciPy's softmax is slow to import

    def decode_predictions(self, scores: np.ndarray) -> np.ndarray:
        return scores.argmax(-1)

    def compute_validation_score(self, logits: np.ndarray, labels: np.ndarray) -> float:
        return float(np.mean(self.decode_predictions(logits) == labels))

    def compute_metrics(self, probabilities: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        """Returns the accuracy, and the recall of the classes that have clips."""
        correct = 100.0 * (self.decode_predictions(probabilities) == labels)
        recalls = {self.classes[label]: float(correct[labels == label].mean()) for label in np.unique(labels)}
        return {
            "accuracy": float(correct.mean()),
            "macro_recall": float(np.mean(list(recalls.values()))),
            "per_class_recall": recalls,
        }


def create_task(classes: Sequence[str]) -> Task:
    """Returns the task of a data set or stored trial with `classes`."""
    return SingleLabelTask(classes)
