"""`SingleLabelTask` against scikit-learn and SciPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn import metrics, preprocessing

from noisy_sed.tasks import SingleLabelTask

CLASSES = ["bell", "dog", "rain", "wind"]
TASK = SingleLabelTask(CLASSES)
RNG = np.random.default_rng(0)
LABELS = RNG.choice([0, 1, 3], 200, p=[0.6, 0.3, 0.1])  # imbalanced, and "rain" is predicted but has no clips
LOGITS = RNG.normal(size=(200, 4)) + np.eye(4)[LABELS]


def test_encoded_labels_and_targets_match_scikit_learn():
    names = [CLASSES[label] for label in LABELS]
    labels = TASK.encode_labels(names)
    assert_array_equal(labels, preprocessing.LabelEncoder().fit(CLASSES).transform(names))
    targets = jax.jit(TASK.encode_targets)(labels)
    assert targets.dtype == np.float32
    assert_array_equal(targets, preprocessing.label_binarize(names, classes=CLASSES))


@pytest.mark.parametrize("scale", [1, 1000])
def test_probabilities_match_scipy_softmax_on_last_axis(scale):
    logits = scale * LOGITS.reshape(2, 100, 4)
    assert_allclose(TASK.compute_probabilities(logits), special.softmax(logits, -1), rtol=1e-10, atol=1e-300)


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("is_traced", [False, True], ids=["numpy", "jax"])
def test_label_losses_match_scipy_log_softmax(scale, is_traced):
    logits = np.float32(scale * LOGITS)
    compute_losses = jax.jit(TASK.compute_label_losses) if is_traced else TASK.compute_label_losses
    expected = -special.log_softmax(logits.astype(float), 1)[np.arange(200), LABELS]
    assert_allclose(compute_losses(logits, LABELS), expected, rtol=1e-6, atol=1e-6 * scale)


def test_mean_label_loss_matches_scikit_learn_log_loss():
    expected = metrics.log_loss(LABELS, special.softmax(LOGITS, 1), labels=range(4))
    assert TASK.compute_label_losses(LOGITS, LABELS).mean() == pytest.approx(expected)


def test_predictions_and_validation_score_match_top_1_accuracy():
    expected = metrics.top_k_accuracy_score(LABELS, LOGITS, k=1, labels=range(4))
    assert metrics.accuracy_score(LABELS, TASK.decode_predictions(LOGITS)) == pytest.approx(expected)
    assert TASK.compute_validation_score(LOGITS, LABELS) == pytest.approx(expected)


def test_metrics_match_scikit_learn_on_classes_with_clips():
    predictions, present_labels = LOGITS.argmax(1), [0, 1, 3]
    recalls = 100 * metrics.recall_score(LABELS, predictions, labels=present_labels, average=None)
    macro_recall = 100 * metrics.recall_score(LABELS, predictions, labels=present_labels, average="macro")
    assert TASK.compute_metrics(special.softmax(LOGITS, 1), LABELS) == {
        "accuracy": pytest.approx(100 * metrics.accuracy_score(LABELS, predictions)),
        "macro_recall": pytest.approx(macro_recall),
        "per_class_recall": pytest.approx(dict(zip(["bell", "dog", "wind"], recalls, strict=True))),
    }
