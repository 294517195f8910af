"""The config keys of the `openset` command.

The defaults are the system of Behravan et al. (2016), except that the out-of-set fraction is estimated.
"""

from collections import ChainMap
from typing import Any

from noisy_sed.linalg.kernel_ridge import DEFAULT_GAMMA, DEFAULT_LANDMARK_COUNT, DEFAULT_RIDGE
from noisy_sed.metrics import NIST_PRIOR
from noisy_sed.openset.registry import DETECTORS, PROJECTION_STEPS
from noisy_sed.settings import Schema, Setting

_BASELINE_DETECTORS = ("one_class_svm", "knn", "class_mean")
_FUSIONS = tuple(f"kse+{name}" for name in _BASELINE_DETECTORS)
_SELECTIONS = ("closed_set", "random", "all_train", "all_dev", "train_and_dev", "detectors")


def create_schema() -> Schema:
    """Returns the schema. Its detector choices include any that are registered later, such as by the config file."""
    detector_names = ChainMap[str, Any](dict.fromkeys(_FUSIONS), DETECTORS)  # type: ignore[arg-type]
    settings = {
        "seed": Setting(0, "Seeds the partitions, random selections and synthetic vectors.", at_least=0),
        "data.train": Setting("", "Labelled vectors. If no file is named, synthetic vectors are used."),
        "data.train_labels": Setting("", "A file of ids and labels, if `data.train` has no labels."),
        "data.dev": Setting("", "Unlabelled vectors, from which the out-of-set class is selected."),
        "data.test": Setting("", "Vectors to label. Optional."),
        "data.dev_key": Setting("", "The ground-truth labels of dev, for evaluation only. Optional."),
        "data.test_key": Setting("", "The ground-truth labels of test, for evaluation only. Optional."),
        "data.columns.id": Setting("", "The column of ids, if its name does not identify it."),
        "data.columns.label": Setting("", "The column of labels, if its name does not identify it."),
        "data.columns.dimensions": Setting((), "The columns of the vector; `*` matches any text.", value_type=str),
        "data.columns.ignored": Setting((), "Columns of metadata; `*` matches any text.", value_type=str),
        "projection.steps": Setting(("wccn", "lda", "length"), "Applied before every detector.", PROJECTION_STEPS),
        "detector.kind": Setting("kse", "The detector that selects the out-of-set vectors.", detector_names),
        "detector.max_members": Setting(
            None, "KSE randomly subsamples a larger class to this size.", at_least=3, value_type=int
        ),
        "detector.neighbours": Setting(5, "The neighbour count of `knn`.", at_least=1, at_most=1000),
        "detector.kse_weight": Setting(0.5, "The weight of KSE in a fusion.", at_least=0, at_most=1),
        "detector.gamma": Setting(
            DEFAULT_GAMMA, "The RBF gamma of `self_training`, at unit total variance.", above=0, at_most=1000
        ),
        "detector.ridge": Setting(DEFAULT_RIDGE, "The ridge of `self_training`.", at_least=0.001, at_most=1000),
        "detector.rounds": Setting(7, "The pseudo-labelling rounds of `self_training`.", at_least=1, at_most=100),
        "detector.landmarks": Setting(
            DEFAULT_LANDMARK_COUNT,
            "The centres on which `self_training` approximates the kernel of over 6 times as many vectors.",
            at_least=1,
        ),
        "selection.share": Setting(
            None, "The fraction of dev to select; `none` estimates it.", at_least=0, at_most=1, value_type=float
        ),
        "backend.kind": Setting(
            "svm", "The classifier; with `detector`, `self_training` classifies.", ("svm", "linear", "detector")
        ),
        "backend.steps": Setting(("whiten", "length"), "Applied before the back end.", PROJECTION_STEPS),
        "backend.c": Setting(3.0, "The margin penalty of the SVM.", above=0, at_most=10_000),
        "cost.prior": Setting(NIST_PRIOR, "The weight of out-of-set errors in the cost.", at_least=0, below=1),
        "compare.detectors": Setting(
            ("kse", *_BASELINE_DETECTORS, *_FUSIONS), "Detectors to evaluate beside `detector.kind`.", detector_names
        ),
        "compare.selections": Setting(
            _SELECTIONS, "Out-of-set selections to evaluate on test; `detectors` adds each detector's.", _SELECTIONS
        ),
        "compare.max_vectors": Setting(6500, "A larger selection is randomly subsampled to this size.", at_least=1),
        "protocol.repeats": Setting(5, "Random partitions of the training set; 0 for none.", at_least=0, at_most=1000),
        "protocol.left_out": Setting(0.4, "The fraction of classes held out as out-of-set.", above=0, below=1),
    }
    return Schema("openset", settings)
