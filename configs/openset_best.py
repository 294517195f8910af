"""The recommended open-set system: self-training in a metric learnt from nearest neighbours.

It estimates the out-of-set fraction of the unlabelled set. docs/openset_results.md compares it with openset_kse.py.
"""

from ml_collections import ConfigDict

from noisy_sed.config import openset_defaults


def get_config() -> ConfigDict:
    config = openset_defaults()
    config.projection.steps = ("neighbour_metric",)
    config.detector.kind = "self_training"
    config.backend.kind = "detector"
    config.compare.detectors = ("knn",)
    config.compare.selections = ()
    config.protocol.repeats = 3
    return config
