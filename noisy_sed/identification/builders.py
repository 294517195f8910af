"""Creates detectors and open-set systems from a config."""

from ml_collections import ConfigDict

from noisy_sed.errors import InputError
from noisy_sed.openset.base import Detector
from noisy_sed.openset.classifiers import KernelSVM, LinearBackend
from noisy_sed.openset.detectors import Fusion
from noisy_sed.openset.registry import create_detector
from noisy_sed.openset.self_training import SelfTraining
from noisy_sed.openset.system import OpenSetSystem


def build_detector(name: str, config: ConfigDict) -> Detector:
    """Returns the unfitted detector `name`, a registered name or a fusion `a+b`, with the settings of `config`."""
    settings = config.detector
    if "+" in name:
        components = [build_detector(component, config) for component in name.split("+")]
        return Fusion(components, (settings.kse_weight, 1 - settings.kse_weight))
    kse_parameters = {"max_members": settings.max_members, "seed": config.seed}
    parameters_by_name = {
        **dict.fromkeys(("kse", "kse_one_sided", "kse_calibrated"), kse_parameters),
        "knn": {"neighbours": settings.neighbours},
        "self_training": {"share": config.selection.share}
        | {key: settings[key] for key in ("gamma", "ridge", "rounds", "landmarks")},
    }
    detector = create_detector(name, **parameters_by_name.get(name, {}))
    if detector.input_name != "vectors":
        raise InputError(
            f"The detector {name!r} scores a classifier's {detector.input_name}, and the openset command has only "
            "vectors. Use it with `predict --detector`, and remove it from detector.kind and compare.detectors."
        )
    return detector


def build_detectors(config: ConfigDict) -> dict[str, Detector]:
    """Returns the unfitted detectors of `config` by name: `detector.kind`, and then `compare.detectors`."""
    return {name: build_detector(name, config) for name in (config.detector.kind, *config.compare.detectors)}


def build_system(config: ConfigDict) -> OpenSetSystem:
    """Returns the unfitted system of `config`."""
    detector = build_detector(config.detector.kind, config)
    if config.backend.kind == "detector":
        if not isinstance(detector, SelfTraining):
            raise InputError(
                f"config.backend.kind=detector requires config.detector.kind=self_training, got "
                f"{config.detector.kind}, which does not classify. Set config.backend.kind to svm or linear."
            )
        if config.compare.selections:
            raise InputError(
                "config.compare.selections requires a back end to train. "
                "Set it to (), or set config.backend.kind to svm or linear."
            )
    backends = {"svm": KernelSVM(config.backend.c), "linear": LinearBackend(), "detector": None}
    return OpenSetSystem(
        detector,
        tuple(config.projection.steps),
        backends[config.backend.kind],
        tuple(config.backend.steps),
        config.selection.share,
        config.cost.prior,
    )
