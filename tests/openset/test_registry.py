import functools
import subprocess
import sys

import numpy as np
import pytest
from scipy import special
from sklearn.ensemble import IsolationForest

from noisy_sed import openset
from noisy_sed.errors import InputError
from noisy_sed.openset.registry import DETECTORS, create_detector

pytestmark = pytest.mark.usefixtures("isolated_registry")


class Radius(openset.Detector):
    def _fit(self, vectors, class_indices):
        self._scales = vectors.std(axis=0)

    def _compute_outlier_scores(self, vectors):
        return np.linalg.norm(vectors / self._scales, axis=1)


class CachedForest(openset.Detector):
    @functools.cached_property
    def forest(self):
        return IsolationForest(n_estimators=5, random_state=0).fit(self.vectors_)

    def _compute_outlier_scores(self, vectors):
        return -self.forest.score_samples(vectors)


def test_registry_and_logit_detectors_import_only_numpy():
    code = """
import sys
from noisy_sed.config.openset import create_schema
from noisy_sed.openset.registry import create_detector
create_schema().validate_config(create_schema().create_config())
create_detector("energy").compute_outlier_scores([[1.0, 2.0]])
import noisy_sed.identification.reporting
print({"jax", "matplotlib", "scipy", "sklearn"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_every_public_name_resolves():
    assert [name for name in openset.__all__ if not hasattr(openset, name)] == []
    assert {"kse", "read_vectors", "nist_cost", "register_detector"} <= set(openset.__all__)


def test_parameters_extend_presets():
    assert repr(create_detector("kse_one_sided")) == "KSE(one_sided=True)"
    assert repr(create_detector("kse_one_sided", calibrated=True)) == "KSE(calibrated=True, one_sided=True)"


def test_logit_detectors_match_scipy_in_input_precision():
    logits = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
    expected = {"energy": -special.logsumexp(logits, 1), "max_probability": 1 - special.softmax(logits, 1).max(1)}
    assert {name for name in DETECTORS if DETECTORS[name].input_name == "logits"} == set(expected)
    for name, scores in expected.items():
        actual = create_detector(name).fit(logits, np.zeros(6)).compute_outlier_scores(logits)
        np.testing.assert_allclose(actual, scores, rtol=1e-5, strict=True)


def test_custom_logit_detector_receives_uncentred_logits():
    class MaxLogit(openset.Detector):
        input_name = "logits"

        def _compute_outlier_scores(self, vectors):
            return -vectors.max(axis=1)

    assert MaxLogit().fit([[5, 1], [3, 9]]).compute_outlier_scores([[2, 7]]).tolist() == [-7]


@pytest.mark.parametrize("detector_class", [Radius, CachedForest])
def test_custom_detector_loads_only_when_registered(detector_class, splits, tmp_path):
    train, _, test = splits
    path, fitted = tmp_path / "detector.npz", detector_class().fit(train.vectors, train.labels)
    expected = fitted.score_samples(test.vectors)
    with pytest.raises(InputError, match="register_detector"):
        openset.save(fitted, path)
    openset.register_detector("custom", detector_class)
    openset.save(fitted, path)
    np.testing.assert_array_equal(openset.load(path).score_samples(test.vectors), expected)
    del DETECTORS._entries["custom"]
    with pytest.raises(InputError, match=r"detector\.npz: Unknown detector 'custom'.*--config"):
        openset.load(path)


@pytest.mark.parametrize("value", [IsolationForest(), np.array([None])], ids=["estimator", "object array"])
def test_unsupported_attribute_is_named_on_save(value, tmp_path):
    openset.register_detector("radius", Radius)
    detector = Radius()
    detector.model_ = value
    with pytest.raises(InputError, match=r"Cannot save Radius\.model_"):
        openset.save(detector, tmp_path / "detector.npz")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: create_detector("missing"), "Unknown detector 'missing'.*class_support"),
        (lambda: create_detector("knn", gamma=1), "Cannot create the detector 'knn'.*gamma"),
        (lambda: create_detector("self_training").fit(np.eye(3)), "requires unlabelled vectors"),
        (lambda: openset.register_detector("kse", Radius), "built-in"),
        (lambda: openset.register_detector("radius", Radius()), "expected a subclass"),
        (lambda: openset.register_detector("audio", type("Audio", (Radius,), {"input_name": "audio"})), "input_name"),
        (lambda: Radius().fit(np.eye(3)).left_out_scores(), "Radius has no leave-one-out scores"),
        (lambda: openset.Fusion([Radius()]).fit(np.eye(3)), "Radius has no leave-one-out scores"),
        (lambda: Radius().fit(np.zeros((3, 2))).score_samples([[0, 0]]), "Radius: .* with 1 NaN"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_invalid_use_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
