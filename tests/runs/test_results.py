import numpy as np
import pytest

from noisy_sed.runs.results import summarise_metrics
from noisy_sed.tasks import SingleLabelTask


def test_summary_of_two_seeds_equals_manual_calculation():
    labels, task = np.array([0, 0, 0, 2]), SingleLabelTask("abc")
    *seed_metrics, ensemble_metrics = (
        task.compute_metrics(np.eye(3)[predictions], labels) for predictions in ([0, 0, 0, 0], [0, 1, 1, 0], labels)
    )
    summary = summarise_metrics(seed_metrics, ensemble_metrics)
    # t(0.975, 1) is 12.706, and the standard error of 75 and 25 is 25.
    assert summary["accuracy"] == {
        "mean": 50,
        "ci95": pytest.approx(317.66, abs=0.01),
        "per_seed": [75, 25],
        "ensemble": 100,
    }
    assert summary["macro_recall"]["per_seed"] == pytest.approx([50, 100 / 6])
    assert list(summary["per_class_recall"]) == ["a", "c"]
