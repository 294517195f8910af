import numpy as np
import pytest
from sklearn.base import clone

from noisy_sed import openset
from noisy_sed.openset.protocol import compare_detectors, generate_partitions


def test_partitions_are_disjoint_seeded_and_hold_out_classes():
    labels = np.repeat([f"l{index}" for index in range(50)], 30)
    first, second = generate_partitions(labels, 2)
    rows = np.concatenate([first.train_rows, first.dev_rows, first.test_rows])
    assert len(set(rows)) == len(rows)
    assert len(set(labels[first.train_rows])) == 30
    assert len(set(labels[first.labels == "out_of_set"]) - set(labels[first.train_rows])) == 20
    assert np.mean(first.labels[first.dev_rows] == "out_of_set") == pytest.approx(0.23, abs=0.01)
    assert set(labels[first.train_rows]) != set(labels[second.train_rows])
    np.testing.assert_array_equal(next(generate_partitions(labels, 1)).test_rows, first.test_rows)


def test_compared_fusion_matches_direct_fit(splits):
    train, dev, test = splits
    fusion = openset.Fusion([openset.SelfTraining(), openset.ClassMean()])
    fit_arguments = train.vectors, train.labels, dev.vectors
    dev_scores, errors = compare_detectors({"fusion": fusion}, *fit_arguments)
    test_scores, _ = compare_detectors({"fusion": fusion}, *fit_arguments, test.vectors)
    assert errors == {}
    np.testing.assert_allclose(dev_scores["fusion"], clone(fusion).fit_and_score_unlabelled(*fit_arguments))
    np.testing.assert_allclose(test_scores["fusion"], -clone(fusion).fit(*fit_arguments).score_samples(test.vectors))
