"""A latent-class model of label noise, fitted to the observed labels by expectation maximisation (EM).

The true class follows a softmax of a clip's cross-validated class scores, and the label follows the true class through
a transition matrix. The last column of every array stands for "out of vocabulary".
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import optimize, special

_EM_ITERATIONS = 12
_LBFGS_ITERATIONS = 4
_PRIOR_CLIP_COUNT = 20  # shrinks each class's transitions towards the mean noise rate
_INITIAL_COEFFICIENTS = (8.0, 0.0, 2.0)
_COEFFICIENT_PENALTY = 0.01
_INTERCEPT_PENALTY = 10.0  # a small class could otherwise be absorbed by one that it is confused with
_INITIAL_NOISE_RATE = 0.3
_MAX_FIT_CLIPS = 8192
_MAX_FIT_ELEMENTS = 2**21


class LabelNoiseModel(NamedTuple):
    """The model's parameters.

    Attributes:
      coefficients: The slope on a class score, the slope on the out-of-vocabulary score and its intercept, and then
        the intercept of each class.
      log_transitions: `log P(label | true class)`, shape `[class_count, class_count + 1]`.
    """

    coefficients: np.ndarray
    log_transitions: np.ndarray

    @classmethod
    def from_prior(cls, class_count: int) -> Self:
        """Returns the initial model for `class_count` classes, with 30% uniform noise."""
        transitions = _build_uniform_transitions(1 - _INITIAL_NOISE_RATE, class_count)
        return cls(np.r_[_INITIAL_COEFFICIENTS, np.zeros(class_count)], np.log(transitions))

    def fit(self, class_scores: np.ndarray, labels: np.ndarray) -> LabelNoiseModel:
        """Returns a new model, fitted by EM from this one's parameters. A large input is subsampled.

        Args:
          class_scores: Cross-validated scores, shape `[clip_count, class_count + 1]`.
          labels: Class indices, shape `[clip_count]`.
        """
        sample_count = min(_MAX_FIT_CLIPS, _MAX_FIT_ELEMENTS // class_scores.shape[1])
        rows = np.random.default_rng(0).permutation(len(labels))[:sample_count]
        class_scores, labels, class_count = class_scores[rows].astype(float), labels[rows], class_scores.shape[1] - 1
        coefficients, log_transitions = self
        for _ in range(_EM_ITERATIONS):
            log_likelihoods = log_transitions[labels]
            coefficients = optimize.minimize(
                _compute_loss_and_gradient,
                coefficients,
                args=(class_scores, log_likelihoods),
                method="L-BFGS-B",
                jac=True,
                bounds=[(0, None)] * 2 + [(None, None)] * (class_count + 1),
                options={"maxiter": _LBFGS_ITERATIONS},
            ).x
            counts = np.zeros_like(log_transitions)
            np.add.at(counts, labels, special.softmax(_compute_logits(coefficients, class_scores) + log_likelihoods, 1))
            label_accuracy = np.trace(counts) / max(counts[:, :-1].sum(), 1e-9)
            counts += _PRIOR_CLIP_COUNT * _build_uniform_transitions(label_accuracy, class_count) + 1e-3 / class_count
            log_transitions = np.log(counts / counts.sum(0))
        return LabelNoiseModel(coefficients, log_transitions)

    def compute_log_posterior(
        self, class_scores: np.ndarray, labels: np.ndarray, temperature: float = 1.0
    ) -> np.ndarray:
        """Returns the unnormalised log posterior of the true class, in the shape of `class_scores`. See `fit`.

        A `temperature` above 1 weakens the evidence of the scores.
        """
        coefficients, log_transitions = (values.astype(np.float32) for values in self)
        return _compute_logits(coefficients, class_scores) / temperature + log_transitions[labels]


def _build_uniform_transitions(label_accuracy: float, class_count: int) -> np.ndarray:
    """Returns a transition matrix with `label_accuracy` on the diagonal, and uniformly distributed errors."""
    transitions = np.full((class_count, class_count + 1), max(1 - label_accuracy, 0) / (class_count - 1))
    transitions[np.diag_indices(class_count)], transitions[:, -1] = label_accuracy, 1 / class_count
    return transitions


def _compute_logits(coefficients: np.ndarray, class_scores: np.ndarray) -> np.ndarray:
    class_slope, oov_slope, oov_intercept = coefficients[:3]
    class_logits = class_slope * class_scores[:, :-1] + coefficients[3:]
    return np.column_stack([class_logits, oov_slope * class_scores[:, -1] + oov_intercept])


def _compute_loss_and_gradient(
    coefficients: np.ndarray, class_scores: np.ndarray, log_likelihoods: np.ndarray
) -> tuple[float, np.ndarray]:
    """Returns the labels' L2-penalised negative log-likelihood, and its gradient with respect to `coefficients`."""
    prior = special.softmax(_compute_logits(coefficients, class_scores), 1)
    joint = prior * np.exp(log_likelihoods)
    evidence = joint.sum(1)
    logit_gradients = prior - joint / evidence[:, None]
    slope_gradients = np.einsum("ij,ij->j", logit_gradients, class_scores)
    gradient = np.r_[slope_gradients[:-1].sum(), slope_gradients[-1], np.roll(logit_gradients.sum(0), 1)]
    penalty_gradient = np.where(np.arange(len(gradient)) < 3, _COEFFICIENT_PENALTY, _INTERCEPT_PENALTY) * coefficients
    return penalty_gradient @ coefficients / 2 - np.log(evidence).sum(), gradient + penalty_gradient
