import numpy as np
import pytest
from numpy.testing import assert_allclose

from noisy_sed.errors import InputError
from noisy_sed.methods import Batch
from noisy_sed.methods.smoothing import LabelSmoothing
from tests.training.helpers import create_config, create_mock_dataset


def compute_smoothing_values(options, source_low_noise_classes=()):
    """Returns the hyperparameters of the `smoothing` keys `options`, on 1 patch of class "a" and 3 of class "b"."""
    dataset = create_mock_dataset([0, 1, 1, 1], source_low_noise_classes)
    method = LabelSmoothing("smoothing", create_config({f"smoothing.{key}": value for key, value in options.items()}))
    method.check_source(dataset.source, dataset.task.classes)
    method.prepare(dataset)
    return method.get_hyperparameters({})


@pytest.mark.parametrize(("options", "expected_eps"), [({}, [0.2, 0.1]), ({"low_noise_classes": ("a",)}, [0.1, 0.2])])
def test_delta_lowers_eps_of_low_noise_classes_from_config_or_else_source(options, expected_eps):
    values = compute_smoothing_values({"eps": 0.15, "delta": 0.05} | options, source_low_noise_classes=("b",))
    assert_allclose(values["eps"], expected_eps, atol=1e-7)


def test_class_eps_with_patch_prior_gives_expected_targets():
    values = compute_smoothing_values({"class_eps": (0.4, 0.2), "prior": "patches"})
    batch = Batch(inputs=None, targets=np.eye(2), labels=None, clip_indices=None, weights=None)
    assert_allclose(LabelSmoothing.transform_batch(None, batch, values).targets, [[0.7, 0.3], [0.05, 0.95]], atol=1e-7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"low_noise_classes": ("c",)}, "names 'c'"),
        ({"delta": 0.05}, "needs config"),
        ({"class_eps": (0.1,)}, "1 values"),
    ],
)
def test_options_inconsistent_with_classes_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        compute_smoothing_values(options)
