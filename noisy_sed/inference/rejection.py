"""Outlier scores of clips that belong to no class, and their calibration."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from noisy_sed.label_quality.feature_space import FeatureNormaliser, concatenate_features
from noisy_sed.label_quality.posterior import LabelPosterior
from noisy_sed.labels import count_class_groups, encode_groups
from noisy_sed.linalg.arrays import map_chunks
from noisy_sed.linalg.kernel_ridge import KernelRidgeClassifier
from noisy_sed.openset.registry import create_detector

DEFAULT_DETECTOR = "class_support"
STORED_KEYS = (
    *(f"{kind}_{field}" for kind in ("descriptor", "embedding") for field in FeatureNormaliser._fields),
    *(f"kernel_{field}" for field in KernelRidgeClassifier._fields),
    "uses_model_embeddings",
    "calibration_scores",
    "calibration_error_probabilities",
    "calibration_weight_exponent",
    "neighbour_mask",
)
# The raw one-sided score favours large classes, and a run's classes may have any size.
_DETECTOR_PARAMETERS = {"kse_one_sided": {"calibrated": True}}
_MAX_REFERENCE_CLIPS = 4096
_SATURATION_SIZE = 150  # balancing large classes lowers the accuracy
_MIN_NEIGHBOUR_PROBABILITY = 0.5  # that a training clip is in the vocabulary
_OUT_OF_FOLD_WEIGHT_EXPONENT = 3
_MIN_SCORE_DEVIATION, _MAX_WIDENING = 0.01, 2.0


class ClipOutputs(NamedTuple):
    """One seed's representation of some clips. Each array has one row per clip."""

    descriptors: np.ndarray
    embeddings: np.ndarray
    logits: np.ndarray

    def select_rows(self, rows: np.ndarray) -> ClipOutputs:
        """Returns the clips that the indices or mask `rows` select."""
        return ClipOutputs(*(values[rows] for values in self))


class Calibration(NamedTuple):
    """The outlier scores of clips, each from a detector that was not fitted on its group.

    A clip's weight is the probability that its label is correct, to the power `weight_exponent`. With 1, uncertain
    out-of-distribution clips would set the threshold. Omitting them would omit the hard clips too.
    """

    scores: np.ndarray = np.zeros(0)
    error_probabilities: np.ndarray = np.zeros(0)
    weight_exponent: float = 2


@dataclasses.dataclass(frozen=True)
class UnknownClassRejector:
    """One seed's outlier detector, on its normalised descriptors and embeddings.

    The default detector is a `KernelRidgeClassifier`, which a run stores, and which scores without scikit-learn.
    `neighbour_mask` marks those of its vectors that can be a clip's nearest neighbour.
    """

    detector: Any
    descriptor_normaliser: FeatureNormaliser
    embedding_normaliser: FeatureNormaliser
    uses_model_embeddings: bool
    calibration: Calibration = dataclasses.field(default_factory=Calibration)
    neighbour_mask: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, bool))

    def compute_class_scores(self, outputs: ClipOutputs) -> np.ndarray:
        """Returns the default detector's scores of `outputs`, shape `[clip_count, class_count]`, about 0 to 1."""
        return self.detector.compute_class_scores(self.compute_vectors(outputs))

    def compute_outlier_scores(self, outputs: ClipOutputs, class_scores: np.ndarray | None = None) -> np.ndarray:
        """Returns one score per clip of `outputs`; higher is more anomalous. Pass `class_scores` if already known."""
        if not isinstance(self.detector, KernelRidgeClassifier):
            return self.detector.compute_outlier_scores(self.select_inputs(outputs))
        vectors, neighbours = self.compute_vectors(outputs), self._neighbours
        similarities = map_chunks(lambda chunk: (chunk @ neighbours.T).max(1, initial=0), vectors, len(neighbours) + 1)
        class_scores = self.detector.compute_class_scores(vectors) if class_scores is None else class_scores
        return _combine_scores(class_scores, similarities if len(neighbours) else 1)

    @functools.cached_property
    def _neighbours(self) -> np.ndarray:
        return self.detector.vectors[np.flatnonzero(self.neighbour_mask)]

    def compute_vectors(self, outputs: ClipOutputs) -> np.ndarray:
        """Returns one unit vector per clip of `outputs`."""
        descriptors = self.descriptor_normaliser.transform(outputs.descriptors)
        embeddings = self.embedding_normaliser.transform(outputs.embeddings)
        return concatenate_features(descriptors, [embeddings], [float(self.uses_model_embeddings)])

    def select_inputs(self, outputs: ClipOutputs) -> np.ndarray:
        """Returns the logits or the vectors of `outputs`, whichever an `openset` detector takes."""
        return outputs.logits if self.detector.input_name == "logits" else self.compute_vectors(outputs)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns a rejector with the default detector as arrays, by `STORED_KEYS`."""
        parts = {
            "descriptor": self.descriptor_normaliser,
            "embedding": self.embedding_normaliser,
            "kernel": self.detector,
            "calibration": self.calibration,
        }
        arrays = {f"{name}_{field}": values for name, part in parts.items() for field, values in part._asdict().items()}
        return arrays | {
            "uses_model_embeddings": np.array(self.uses_model_embeddings),
            "neighbour_mask": self.neighbour_mask,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Inverts `to_arrays`."""

        def read_part(name: str, part_class: Any) -> Any:
            return part_class(*(arrays[f"{name}_{field}"] for field in part_class._fields))

        return cls(
            read_part("kernel", KernelRidgeClassifier),
            read_part("descriptor", FeatureNormaliser),
            read_part("embedding", FeatureNormaliser),
            bool(arrays["uses_model_embeddings"]),
            read_part("calibration", Calibration),
            arrays["neighbour_mask"],
        )


def fit_rejector(
    name: str,
    outputs: ClipOutputs,
    labels: np.ndarray,
    splits: np.ndarray,
    groups: np.ndarray,
    posterior: LabelPosterior,
    uses_model_embeddings: bool = True,
    has_normalised_descriptors: bool = False,
) -> UnknownClassRejector:
    """Fits a detector on a sample of the training clips, and calibrates it on the validation clips of other groups.

    The default detector is also calibrated on the out-of-fold scores of that sample.

    Args:
      name: A registered detector. The default one learns from the label posterior of all training clips, including
        out-of-distribution ones. The others learn from the clips whose label is probably correct.
      outputs: Of all clips.
      labels: Class indices, shape `[clip_count]`.
      splits: Shape `[clip_count]`.
      groups: Shape `[clip_count]`; empty for a clip without a group.
      posterior: Of all clips.
      uses_model_embeddings: Whether the vectors include the model's embeddings.
      has_normalised_descriptors: Whether the descriptors are unit vectors from a `DescriptorModel`.
    """
    is_default, train_mask = name == DEFAULT_DETECTOR, splits == "train"
    detector = None if is_default else create_detector(name, **_DETECTOR_PARAMETERS.get(name, {}))
    rows = _sample_by_class(labels, train_mask & (is_default | (posterior.error_probabilities < 0.5)))
    references = outputs.select_rows(rows)
    normalisers = (
        FeatureNormaliser.fit_descriptors(references.descriptors, has_normalised_descriptors),
        FeatureNormaliser.fit(references.embeddings),
    )
    rejector = UnknownClassRejector(detector, *normalisers, uses_model_embeddings)
    validation_mask = (splits == "validation") & ((groups == "") | ~np.isin(groups, groups[train_mask]))
    validation_outputs = outputs.select_rows(validation_mask)
    validation_errors = posterior.error_probabilities[validation_mask]
    if detector is not None:
        detector.fit(rejector.select_inputs(references), labels[rows])
        calibration = Calibration(rejector.compute_outlier_scores(validation_outputs), validation_errors)
        return dataclasses.replace(rejector, calibration=calibration)

    targets = posterior.select_rows(rows).compute_targets(labels[rows], outputs.logits.shape[1])
    group_indices = encode_groups(groups[rows])
    # Without its only group, a class would be unknown.
    usable_mask = count_class_groups(labels[rows], group_indices)[labels[rows]] > 1
    errors = np.r_[posterior.error_probabilities[rows][usable_mask], validation_errors]

    def fit_and_score(rejector: UnknownClassRejector) -> tuple[UnknownClassRejector, np.ndarray]:
        rejector, scores = _fit_default_detector(rejector, references, targets, group_indices)
        return rejector, np.r_[scores[usable_mask], rejector.compute_outlier_scores(validation_outputs)]

    rejector, scores = fit_and_score(rejector)
    if uses_model_embeddings:
        _, descriptor_scores = fit_and_score(dataclasses.replace(rejector, uses_model_embeddings=False))
        weights = (1 - errors) ** _OUT_OF_FOLD_WEIGHT_EXPONENT
        scores = _correct_optimism(scores, descriptor_scores, weights, usable_mask.sum())
    return dataclasses.replace(rejector, calibration=Calibration(scores, errors, _OUT_OF_FOLD_WEIGHT_EXPONENT))


def _fit_default_detector(
    rejector: UnknownClassRejector, references: ClipOutputs, targets: np.ndarray, groups: np.ndarray
) -> tuple[UnknownClassRejector, np.ndarray]:
    """Returns the fitted `rejector`, and each reference's outlier score from a fit without its group."""
    vectors, neighbour_mask = rejector.compute_vectors(references), targets.sum(1) > _MIN_NEIGHBOUR_PROBABILITY
    class_scores = KernelRidgeClassifier.compute_left_out_class_scores(vectors, targets, groups, _SATURATION_SIZE)
    similarities = (vectors @ vectors[neighbour_mask].T) * (groups[:, None] != groups[neighbour_mask])
    detector = KernelRidgeClassifier.fit(vectors, targets, _SATURATION_SIZE)
    scores = _combine_scores(class_scores, similarities.max(1, initial=0) if neighbour_mask.any() else 1)
    return dataclasses.replace(rejector, detector=detector, neighbour_mask=neighbour_mask), scores


def _combine_scores(class_scores: np.ndarray, similarities: np.ndarray | float) -> np.ndarray:
    """Returns outlier scores, which are high between classes, near an out-of-distribution clip, or far from all."""
    return 2 - class_scores.max(1) - similarities


def _correct_optimism(
    scores: np.ndarray, descriptor_scores: np.ndarray, weights: np.ndarray, train_count: int
) -> np.ndarray:
    """Shifts and widens the training clips' `scores`, since the network has seen the clips that it embeds.

    In both splits, the scores then have the same mean and deviation relative to `descriptor_scores`. That pairing
    cancels the difficulty of the clips, so a few validation clips suffice.

    Args:
      scores: Outlier scores of `train_count` training clips, and then of the validation clips.
      descriptor_scores: Those of a detector without embeddings.
      weights: Of the same clips.
      train_count: The number of training clips.
    """
    train_rows, validation_rows = slice(train_count), slice(train_count, None)
    if not (weights[train_rows].any() and weights[validation_rows].any()):
        return scores

    def compute_moments(rows: slice) -> tuple[float, float, float]:
        pairs = np.stack([scores[rows], descriptor_scores[rows]], 1)
        means = np.average(pairs, 0, weights[rows])
        deviations = np.sqrt(np.average((pairs - means) ** 2, 0, weights[rows])) + _MIN_SCORE_DEVIATION
        return means[0], means[0] - means[1], deviations[0] / deviations[1]

    mean, train_offset, train_ratio = compute_moments(train_rows)
    _, validation_offset, validation_ratio = compute_moments(validation_rows)
    shift, scale = max(validation_offset - train_offset, 0), np.clip(validation_ratio / train_ratio, 1, _MAX_WIDENING)
    return np.r_[mean + shift + scale * (scores[train_rows] - mean), scores[validation_rows]]


def compute_conformal_threshold(scores: np.ndarray, weights: np.ndarray, false_rejection: float) -> float:
    """Returns the conformal quantile of `scores` nearest to the rate `false_rejection`, with `weights` in [0, 1]."""
    order = np.argsort(scores)
    counts = np.cumsum(weights[order] if weights.any() else np.ones(len(order)), dtype=float)
    required_count = min((counts[-1] + 1) * (1 - false_rejection), counts[-1])
    return float(scores[order][np.searchsorted(counts, required_count - 0.5)])


def _sample_by_class(labels: np.ndarray, eligible_mask: np.ndarray) -> np.ndarray:
    """Returns the sorted indices of a sample of `eligible_mask`, with the same maximum count for each class."""
    rng, classes = np.random.default_rng(0), np.unique(labels)
    max_count = max(_MAX_REFERENCE_CLIPS // len(classes), 1)
    samples = [rng.permutation(np.flatnonzero(eligible_mask & (labels == label)))[:max_count] for label in classes]
    return np.sort(np.concatenate(samples))
