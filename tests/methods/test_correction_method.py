import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from noisy_sed.label_quality.posterior import LabelPosterior
from noisy_sed.methods.losses import Loss
from noisy_sed.methods.registry import create_enabled_methods
from noisy_sed.settings import Setting
from noisy_sed.training.step import StepInputs
from tests.training.helpers import (
    STANDARDISATION,
    LinearModel,
    create_config,
    create_hyperparameters,
    create_mock_dataset,
    create_step_builder,
)

LABELS = np.array([0, 0, 2, 1])
POSTERIOR = LabelPosterior(
    error_probabilities=np.float32([0, 0.9, 1, 0.6]),
    alternative_classes=np.int32([1, 2, 1, 0]),
    alternative_probabilities=np.float32([0, 0.6, 1, 0]),
)
# These give the smoothed targets t0 = [0.8, 0.1, 0.1], t1 = [0, 1, 0] and t2 = [0.2, 0.2, 0.6].
CLASS_EPS = (0.3, 0.0, 0.6)
EXPECTED_TARGETS = np.array(
    [
        [0.8, 0.1, 0.1],  # t0: the label is correct
        [0.3, 0.23, 0.47],  # 0.1 t0 + 0.6 t2 + 0.3 / 3
        [0.0, 1.0, 0.0],  # t1: the alternative class has its own eps, not that of the label
        [0.2, 0.6, 0.2],  # 0.4 t1 + 0.6 / 3
    ]
)
# Reports one column of the targets as the step's losses.
TARGET_COLUMN_LOSS = Loss(lambda logits, targets, column: targets[:, column], {"column": Setting(0, "A class index")})


@pytest.mark.parametrize(
    ("clip_indices", "weights", "mixup_alpha"),
    [([[3, 1, 0, 2]], [1.0], 0.0), ([[3, 1, 0, 2], [1, 2, 3, 0]], [0.75, 0.25], 0.3)],
    ids=["without_mixup", "with_mixup"],
)
def test_step_applies_label_correction_to_per_class_smoothed_targets(clip_indices, weights, mixup_alpha):
    config = create_config({"smoothing.class_eps": CLASS_EPS, "relabel.rounds": 1, "mixup.alpha": mixup_alpha})
    method_values = {}
    for name, method in create_enabled_methods(config).items():
        method.prepare(create_mock_dataset(LABELS))
        method_values[name] = method.get_hyperparameters(POSTERIOR._asdict() if name == "relabel" else {})
    builder = create_step_builder(LinearModel(), [TARGET_COLUMN_LOSS], method_values)
    state, train_step = builder.create_train_state(0), jax.jit(builder.train_step)
    clip_indices = np.array(clip_indices)
    inputs = StepInputs(LABELS[clip_indices], clip_indices, np.outer(weights, np.ones(4)))
    patches = [np.zeros((4, 16, 8), np.float32)] * len(weights)
    expected = np.average(EXPECTED_TARGETS[clip_indices], 0, weights)
    for column in range(3):
        hyperparameters = create_hyperparameters(method_values, column=column)
        _, outputs = train_step(state, STANDARDISATION, hyperparameters, patches, inputs)
        assert_allclose(outputs.losses, expected[:, column], atol=1e-6)
