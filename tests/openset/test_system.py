import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from noisy_sed import openset
from noisy_sed.errors import InputError
from noisy_sed.openset import OpenSetSystem, nist_cost
from noisy_sed.openset.protocol import generate_partitions, generate_synthetic_sets


def create_kse_system(**overrides):
    parameters = {"projection": ("wccn", "lda", "length"), "backend": openset.KernelSVM(), "share": 0.23}
    return OpenSetSystem(openset.KSE(), **parameters | overrides)


@pytest.mark.parametrize("fraction", [0, 0.05, 0.23, 0.5])
@pytest.mark.parametrize("landmarks", [200, 4096])
def test_default_system_estimates_out_of_set_fraction(fraction, landmarks):
    train, dev, test = generate_synthetic_sets(
        class_count=6, class_size=150, unlabelled_count=600, dimensions=16, out_of_set_fraction=fraction, separation=6
    )
    system = OpenSetSystem(openset.SelfTraining(landmarks=landmarks)).fit(train.vectors, train.labels, dev.vectors)
    assert system.share_ == pytest.approx(fraction, abs=0.05)
    assert system.selected_.mean() == pytest.approx(system.share_, abs=0.001)
    assert nist_cost(system.predict(test.vectors), test.labels) < 12


def test_duplicate_vectors_do_not_change_scores(splits):
    train, dev, test = splits
    for system in (OpenSetSystem(), create_kse_system(share=None)):
        reference = clone(system).fit(train.vectors, train.labels, dev.vectors)
        system.fit(train.vectors.repeat(2, 0), train.labels.repeat(2), np.vstack([dev.vectors, dev.vectors]))
        assert (system.share_, system.copies_) == (reference.share_, 350)
        np.testing.assert_array_equal(system.unlabelled_scores_, np.tile(reference.unlabelled_scores_, 2))
        np.testing.assert_array_equal(system.score_samples(test.vectors), reference.score_samples(test.vectors))


@pytest.mark.parametrize("fraction", [0, 0.2])
def test_class_proportions_do_not_inflate_estimate(fraction):
    train, dev, _ = generate_synthetic_sets(
        class_count=6, class_size=150, unlabelled_count=1200, dimensions=20, separation=7
    )
    in_set_rows = np.flatnonzero(
        np.isin(dev.labels, ["class_00", "class_01"]) | ((np.arange(1200) < 60) & (dev.labels != "out_of_set"))
    )
    outlier_rows = np.flatnonzero(dev.labels == "out_of_set")[: round(len(in_set_rows) * fraction / (1 - fraction))]
    system = OpenSetSystem().fit(train.vectors, train.labels, dev.vectors[np.append(in_set_rows, outlier_rows)])
    assert system.share_ == pytest.approx(fraction, abs=0.07)


@pytest.mark.parametrize(
    "system", [OpenSetSystem(), openset.SelfTraining(), create_kse_system(share=None, projection=())]
)
def test_dev_that_does_not_resemble_train_raises_input_error_unless_share_is_set(system, splits):
    train, dev, _ = splits
    with pytest.raises(InputError, match=r"does not resemble train.*selection\.share"):
        system.fit(train.vectors, train.labels, dev.vectors + 10)
    assert clone(system).set_params(share=0.99).fit(train.vectors, train.labels, dev.vectors + 10).share_ == 0.99


def test_high_out_of_set_fraction_is_estimated():
    train, dev, _ = generate_synthetic_sets(class_count=6, unlabelled_count=400, out_of_set_fraction=0.85, separation=7)
    assert OpenSetSystem().fit(train.vectors, train.labels, dev.vectors).share_ == pytest.approx(0.85, abs=0.05)


@pytest.mark.parametrize(
    ("estimator", "method"),
    [
        (OpenSetSystem(), "predict"),
        (openset.SelfTraining(), "score_samples"),
        (openset.Projection(("whiten",)), "transform"),
        (openset.CosineBaseline(), "predict"),
    ],
)
def test_dataframe_columns_are_matched_by_name(estimator, method, splits):
    train, dev, test = (pd.DataFrame(split.vectors).add_prefix("x") for split in splits)
    expected = getattr(clone(estimator).fit(train, splits[0].labels, dev), method)(test.to_numpy())
    apply_method = getattr(clone(estimator).fit(train, splits[0].labels, dev.iloc[:, ::-1]), method)
    assert apply_method(test.iloc[:, ::-1]) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(InputError, match="'x0' is missing"):
        apply_method(test.rename(columns={"x0": "age"}))


def test_zero_share_rejects_nothing(splits):
    train, dev, test = splits
    for system in (OpenSetSystem(share=0), create_kse_system(share=0)):
        assert set(system.fit(train.vectors, train.labels, dev.vectors).predict(test.vectors)) == set(train.labels)


@pytest.mark.parametrize("fraction", [0, 0.4])
def test_supervised_projection_does_not_inflate_estimate(fraction):
    train, dev, _ = generate_synthetic_sets(
        class_count=6, class_size=100, unlabelled_count=400, dimensions=150, out_of_set_fraction=fraction, separation=9
    )
    system = OpenSetSystem(openset.ClassMean(), ("lda",), openset.LinearBackend())
    assert system.fit(train.vectors, train.labels, dev.vectors).share_ == pytest.approx(fraction, abs=0.1)


def test_prior_changes_predictions_but_not_selection(splits):
    train, dev, test = splits
    low, high = (
        OpenSetSystem(share=0.2, prior=prior).fit(train.vectors, train.labels, dev.vectors) for prior in (0.01, 0.8)
    )
    np.testing.assert_array_equal(low.selected_, high.selected_)
    assert (low.predict(test.vectors) == "out_of_set").sum() < (high.predict(test.vectors) == "out_of_set").sum()


@pytest.mark.parametrize(
    "system", [OpenSetSystem(), create_kse_system(), create_kse_system(backend=openset.LinearBackend())]
)
def test_loaded_system_predicts_independently_of_batch(system, splits, tmp_path):
    train, dev, test = splits
    labels = system.fit(train.vectors, train.labels, dev.vectors).predict(test.vectors)
    openset.save(system, tmp_path / "system.npz")
    loaded = openset.load(tmp_path)
    assert [loaded.predict(vector[None])[0] for vector in test.vectors] == labels.tolist()
    np.testing.assert_equal(loaded.predict_and_score(test.vectors), (labels, system.score_samples(test.vectors)))
    assert loaded.estimate_ == system.estimate_
    assert nist_cost(labels, test.labels) < 30


def test_default_system_is_scale_invariant_with_singleton_class(splits):
    train, dev, test = splits
    first, second = (
        OpenSetSystem()
        .fit(train.vectors[39:] * scale, train.labels[39:], dev.vectors * scale)
        .predict(test.vectors * scale)
        for scale in (1, 2.0**-40)
    )
    np.testing.assert_array_equal(first, second)
    in_set_mask = np.isin(test.labels, train.labels[40:])
    assert (first == test.labels)[in_set_mask].mean() > 0.7


@pytest.mark.parametrize(
    ("system", "labels", "message"),
    [
        (OpenSetSystem(), ["a"] * 4, "2 to 1,000 classes"),
        (OpenSetSystem(), ["a", "out_of_set"] * 2, "cannot be a training class"),
        (OpenSetSystem(), [0, 1] * 100_000, "limit is 200,000.*linear back end"),
        (OpenSetSystem(openset.SelfTraining(landmarks=20_000)), [0, 1] * 15_000, "fewer landmarks"),
        (create_kse_system(), list(range(201)), "201 classes, and the limit is 200"),
        (create_kse_system(), [0, 1] * 13_000, "in two classes"),
        (create_kse_system(backend=None), [0, 1] * 2, "backend=None requires a SelfTraining detector, got KSE"),
    ],
)
def test_invalid_input_raises_input_error(system, labels, message):
    with pytest.raises(InputError, match=message):
        system.fit(np.zeros((len(labels), 2)), labels, np.zeros((3, 2)))


@pytest.mark.parametrize("relative_path", ["speech_ivectors/train.tsv", "arabic_ivectors"])
def test_default_system_has_lower_cost_than_kse_on_real_ivectors(relative_path, shared_data):
    vector_set = openset.read_vectors(shared_data / relative_path, labelled=True)
    (partition,) = generate_partitions(vector_set.labels, 1, held_out_fraction=0.25)
    train, dev, test = (
        vector_set.vectors[rows] for rows in (partition.train_rows, partition.dev_rows, partition.test_rows)
    )
    train_labels, test_labels = partition.labels[partition.train_rows], partition.labels[partition.test_rows]
    default_cost, kse_cost = (
        nist_cost(system.fit(train, train_labels, dev).predict(test), test_labels)
        for system in (OpenSetSystem(), create_kse_system())
    )
    assert default_cost < kse_cost
