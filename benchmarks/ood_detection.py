"""How well a run's detectors separate out-of-distribution (OOD) clips from its test clips."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from noisy_sed.analysis.run import Run
from noisy_sed.features.base import ClipFeatures

_FALSE_REJECTION_RATE = 0.05
_DETECTOR_NAMES = (
    *("class_support", "kse", "kse_one_sided", "knn", "class_mean", "one_class_svm", "mahalanobis"),
    *("max_probability", "energy"),
)


def evaluate_detectors(
    run: Run, ood_path: Path, detector_names: Iterable[str] = _DETECTOR_NAMES
) -> dict[str, dict[str, float]]:
    """Returns each detector's AUROC, and the fractions that it rejects at a false rejection rate of 5%.

    Args:
      run: A finished run with a test split.
      ood_path: A manifest of OOD clips or, for a run on embeddings, a file of their vectors.
      detector_names: Values of `predict --detector`.
    """
    predictor, test_clips = run.create_predictor(), run.clips.query("split == 'test'")
    extractor = predictor.model.extractor

    def extract_features(path: str | Path) -> list[ClipFeatures]:
        return [extractor.extract_features(clip) for clip in predictor.list_clips(path)]

    if extractor.reads_audio:
        test_features = [values for path in test_clips.file for values in extract_features(path)]
    else:  # the descriptors of a precomputed embedding are the embedding itself
        (descriptors,) = run.stored_trial.select_finished_seeds()[0].read_outputs("descriptors")
        test_features = [ClipFeatures(values, 0) for values in descriptors[test_clips.index, None]]
    features = test_features + extract_features(ood_path)
    outputs = predictor.model.compute_outputs(features)
    silent_mask = np.array([extractor.is_silent(clip.values) for clip in features])
    ood_mask, metrics = np.arange(len(features)) >= len(test_features), {}
    for name in detector_names:
        decider = predictor.create_unknown_decider(name, _FALSE_REJECTION_RATE)
        rejections, scores = np.array(decider.decide_clips(outputs, silent_mask), float).T
        metrics[name] = {
            "AUROC": roc_auc_score(ood_mask, scores),
            "known rejected": rejections[~ood_mask].mean(),
            "OOD rejected": rejections[ood_mask].mean(),
        }
    return metrics
