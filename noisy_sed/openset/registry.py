"""The names of detectors and projection steps, for configs, `predict --detector` and saved files.

Importing this module imports none of their classes, and so neither scikit-learn nor JAX.
"""

from typing import Any

from noisy_sed.errors import InputError
from noisy_sed.registry import Registry

DETECTORS: Registry[type[Any]] = Registry(
    "detector",
    {
        "class_support": "noisy_sed.openset.detectors:KernelRidgeDetector",
        "kse": "noisy_sed.openset.ks.detector:KSE",
        "kse_one_sided": "noisy_sed.openset.ks.detector:KSE",
        "kse_calibrated": "noisy_sed.openset.ks.detector:KSE",
        "knn": "noisy_sed.openset.detectors:NearestNeighbours",
        "class_mean": "noisy_sed.openset.detectors:ClassMean",
        "one_class_svm": "noisy_sed.openset.detectors:OneClassSVM",
        "mahalanobis": "noisy_sed.openset.detectors:RelativeMahalanobis",
        "self_training": "noisy_sed.openset.self_training:SelfTraining",
        "max_probability": "noisy_sed.openset.logit_detectors:MaxProbability",
        "energy": "noisy_sed.openset.logit_detectors:Energy",
    },
)
PROJECTION_STEPS: Registry[type[Any]] = Registry(
    "projection step",
    {
        "centre": "noisy_sed.openset.projections:Centre",
        "whiten": "noisy_sed.openset.projections:Whiten",
        "wccn": "noisy_sed.openset.projections:WCCN",
        "lda": "noisy_sed.openset.projections:LDA",
        "length": "noisy_sed.openset.projections:Length",
        "neighbour_metric": "noisy_sed.openset.projections:NeighbourMetric",
    },
)
_PRESET_PARAMETERS = {"kse_one_sided": {"one_sided": True}, "kse_calibrated": {"calibrated": True}}
_INPUT_NAMES = ("vectors", "logits")


def register_detector(name: str, detector_class: type[Any]) -> None:
    """Makes a detector available by name to configs, `predict --detector`, `save` and `load`.

    Args:
      name: Lower-case letters, digits and underscores, and not a built-in name.
      detector_class: A subclass of `openset.Detector` whose parameters all have defaults.
    """
    from noisy_sed.openset.base import Detector

    if not (isinstance(detector_class, type) and issubclass(detector_class, Detector)):
        raise InputError(f"Detector {name!r}: expected a subclass of openset.Detector, got {detector_class!r}.")
    if detector_class.input_name not in _INPUT_NAMES:
        raise InputError(
            f"Detector {name!r}: expected input_name in {_INPUT_NAMES}, got {detector_class.input_name!r}."
        )
    DETECTORS.register(name, detector_class)


def create_detector(name: str, **parameters: Any) -> Any:
    """Returns an unfitted detector of the registered `name`, with `parameters` passed to its constructor.

    It has `input_name` ("vectors" or "logits"), `fit(X, y)` and `compute_outlier_scores(X)`.
    """
    detector_class = DETECTORS[name]
    try:
        return detector_class(**_PRESET_PARAMETERS.get(name, {}) | parameters)
    except TypeError as error:
        raise InputError(f"Cannot create the detector {name!r} with the parameters {parameters}: {error}.") from error
