import numpy as np
import pytest
from sklearn.base import clone

from noisy_sed import openset
from noisy_sed.openset import duplicates
from noisy_sed.openset.protocol import generate_synthetic_sets

TRAIN, DEV, TEST = generate_synthetic_sets(class_count=4, class_size=50, unlabelled_count=200, separation=7)
CLASS_INDICES = np.repeat(np.arange(4), 50)


def add_duplicates(vectors, noise, count, stride=1):
    """Returns `vectors` followed by noisy duplicates, and each row's original."""
    rows = np.tile(np.arange(0, len(vectors), stride), count)
    jitter = noise * vectors.std(axis=0) * np.random.default_rng(0).normal(size=(len(rows), vectors.shape[1]))
    return np.vstack([vectors, vectors[rows] + jitter]), np.append(np.arange(len(vectors)), rows)


@pytest.mark.parametrize("noise", [0, 1e-6, 0.01, 0.1, 0.3])
@pytest.mark.parametrize(("count", "stride"), [(1, 1), (10, 1), (3, 5)])
def test_duplicates_are_grouped_with_their_originals(noise, count, stride):
    vectors, originals = add_duplicates(TRAIN.vectors, noise, count, stride)
    train, dev = duplicates.find_distinct_rows(vectors, CLASS_INDICES[originals], DEV.vectors)
    assert len(set(originals[train.rows])) == len(train.rows) >= 197  # a few close neighbours can be merged too
    np.testing.assert_array_equal(train.inverse, train.inverse[originals])
    assert len(dev.rows) == 200


@pytest.mark.parametrize("count", [1, 4])
def test_originals_represent_shuffled_duplicates(count):
    vectors, originals = add_duplicates(TRAIN.vectors, 0.4, count)
    order = np.random.default_rng(0).permutation(len(vectors))
    train, _ = duplicates.find_distinct_rows(vectors[order], CLASS_INDICES[originals[order]], DEV.vectors)
    assert np.mean(order[train.rows] < 200) > 0.8


@pytest.mark.parametrize(("name", "size"), [("_MAX_BLOCK_SIZE", 32), ("_SCREENING_SIZE", 100)])
def test_duplicates_are_found_across_blocks_and_after_screening(name, size, monkeypatch):
    monkeypatch.setattr(duplicates, name, size)
    vectors, originals = add_duplicates(TRAIN.vectors, 0.05, 1)
    train, _ = duplicates.find_distinct_rows(vectors, CLASS_INDICES[originals], DEV.vectors)
    assert sorted(originals[train.rows]) == list(range(200))


@pytest.mark.parametrize("dimensions", [1, 2, 4, 64])
def test_independent_vectors_and_tight_speakers_are_not_duplicates(dimensions):
    rng = np.random.default_rng(0)
    speakers = np.tile(10 * rng.normal(size=(40, dimensions)), (5, 1))
    train, dev = speakers + rng.normal(size=(2, 200, dimensions))
    assert [len(each.rows) for each in duplicates.find_distinct_rows(train, np.arange(200) % 2, dev)] == [200, 200]


def test_tight_out_of_set_class_is_not_duplicates():
    outliers = 5 + 0.1 * np.random.default_rng(0).normal(size=(30, 40))
    assert (
        len(duplicates.find_distinct_rows(TRAIN.vectors, CLASS_INDICES, np.vstack([DEV.vectors, outliers]))[1].rows)
        == 230
    )


@pytest.mark.parametrize(
    "estimator",
    [
        openset.OpenSetSystem(),
        openset.OpenSetSystem(openset.NearestNeighbours(), ("centre",), openset.KernelSVM()),
        openset.SelfTraining(),
    ],
)
def test_near_duplicates_do_not_change_estimate_or_scores(estimator):
    reference = clone(estimator).fit(TRAIN.vectors, TRAIN.labels, DEV.vectors)
    vectors, originals = add_duplicates(TRAIN.vectors, 0.1, 2)
    dev, dev_originals = add_duplicates(DEV.vectors, 0.1, 1)
    fitted = clone(estimator).fit(vectors, TRAIN.labels[originals], dev)
    assert (fitted.share_, *fitted.estimate_) == pytest.approx((reference.share_, *reference.estimate_), abs=1e-3)
    assert 0.05 < fitted.estimate_.value < 0.35  # the true fraction is 0.23
    np.testing.assert_allclose(fitted.unlabelled_scores_, reference.unlabelled_scores_[dev_originals], atol=0.02)
    np.testing.assert_allclose(fitted.score_samples(TEST.vectors), reference.score_samples(TEST.vectors), atol=0.02)


def test_jittered_speech_ivectors_reject_no_in_set_vector(shared_data):
    speech = openset.read_vectors(shared_data / "speech_ivectors/train.tsv", labelled=True)
    train, dev, test = np.split(np.random.default_rng(0).permutation(len(speech.ids))[:1400], [600, 1000])
    vectors, originals = add_duplicates(speech.vectors[train], 0.1, 1)
    system = openset.OpenSetSystem().fit(vectors, speech.labels[train][originals], speech.vectors[dev])
    assert (system.copies_, np.sum(system.predict(speech.vectors[test]) == "out_of_set")) == (600, 0)
