"""Estimators in a scikit-learn Pipeline."""

import numpy as np
import pytest
import sklearn
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from noisy_sed import openset
from noisy_sed.errors import InputError

SEMI_SUPERVISED = [
    openset.SelfTraining(),
    openset.Fusion([openset.ClassMean(), openset.SelfTraining()]),
    openset.OpenSetSystem(),
    openset.CosineBaseline(),
    openset.Projection(["whiten"]),
]
for_each_estimator = pytest.mark.parametrize("estimator", SEMI_SUPERVISED, ids=lambda value: type(value).__name__)


@pytest.fixture
def unscaled_splits(splits):
    """Training vectors, their labels and unlabelled vectors, far from zero mean and unit variance."""
    train, dev, _ = splits
    return train.vectors * 50 + 300, train.labels, dev.vectors * 50 + 300


def compute_outputs(estimator, vectors):
    method_name = next(name for name in ("score_samples", "predict", "transform") if hasattr(estimator, name))
    return getattr(estimator, method_name)(vectors)


def test_supervised_detector_works_after_projection(splits):
    train, _, test = splits
    pipeline = make_pipeline(openset.Projection(["whiten", "length"]), openset.NearestNeighbours(3))
    members, queries = map(pipeline.fit(train.vectors, train.labels)[0].transform, (train.vectors, test.vectors))
    np.testing.assert_allclose(-pipeline.score_samples(test.vectors), np.sort(cdist(queries, members))[:, :3].sum(1))


@for_each_estimator
def test_transform_input_matches_manual_scaling(estimator, unscaled_splits):
    vectors, labels, unlabelled = unscaled_splits
    scale = StandardScaler().fit(vectors).transform
    expected = compute_outputs(clone(estimator).fit(scale(vectors), labels, scale(unlabelled)), scale(unlabelled))
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), clone(estimator), transform_input=["unlabelled"])
        pipeline.fit(vectors, labels, unlabelled=unlabelled)
        np.testing.assert_array_equal(compute_outputs(pipeline, unlabelled), expected)


@for_each_estimator
def test_untransformed_unlabelled_raises_input_error(estimator, unscaled_splits):
    vectors, labels, unlabelled = unscaled_splits
    pipeline = make_pipeline(StandardScaler(), clone(estimator))
    with pytest.raises(InputError, match=r'transform_input=\["unlabelled"\]'):
        pipeline.fit(vectors, labels, **{f"{pipeline.steps[-1][0]}__unlabelled": unlabelled})


@pytest.mark.parametrize(
    ("pipeline", "keyword", "has_routing"),
    [
        (make_pipeline(StandardScaler(), openset.SelfTraining()), "unlabelled", True),
        (make_pipeline(StandardScaler(copy=False), openset.SelfTraining()), "selftraining__unlabelled", False),
        (make_pipeline(openset.Projection(["lda"]), openset.SelfTraining()), "selftraining__unlabelled", False),
        (make_pipeline(StandardScaler(), make_pipeline(openset.SelfTraining())), "unlabelled", True),
        (make_pipeline(StandardScaler(), openset.Projection(), openset.ClassMean()), "projection__unlabelled", False),
    ],
    ids=["routing only", "in-place step", "fewer dimensions", "nested", "intermediate step"],
)
def test_untransformed_unlabelled_is_detected_in_other_pipelines(pipeline, keyword, has_routing, unscaled_splits):
    vectors, labels, unlabelled = unscaled_splits
    with (
        sklearn.config_context(enable_metadata_routing=has_routing),
        pytest.raises(InputError, match="transform_input"),
    ):
        pipeline.fit(vectors, labels, **{keyword: unlabelled})


@pytest.mark.parametrize(
    ("pipeline", "keyword"),
    [
        (make_pipeline("passthrough", openset.SelfTraining()), "selftraining__unlabelled"),
        (make_pipeline(openset.Projection(["whiten"]), openset.ClassMean()), "projection__unlabelled"),
        (make_pipeline(StandardScaler(), openset.Fusion([openset.ClassMean()])), "fusion__unlabelled"),
    ],
    ids=["no transformer", "first step", "unused"],
)
def test_unlabelled_that_needs_no_transform_is_accepted(pipeline, keyword, splits):
    train, dev, test = splits
    pipeline.fit(train.vectors, train.labels, **{keyword: dev.vectors})
    assert openset.equal_error_rate(-pipeline.score_samples(test.vectors), test.labels == "out_of_set") < 35


def test_routed_pipeline_feeds_projection_and_detector(splits, tmp_path):
    train, dev, _ = splits
    projection = openset.Projection(["whiten"]).fit(train.vectors, train.labels, dev.vectors)
    train_vectors, dev_vectors = map(projection.transform, (train.vectors, dev.vectors))
    expected = openset.SelfTraining().fit(train_vectors, train.labels, dev_vectors).share_
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(clone(projection), openset.SelfTraining(), transform_input=["unlabelled"])
        pipeline.fit(train.vectors, train.labels, unlabelled=dev.vectors)
    openset.save(pipeline[-1], tmp_path / "detector.npz")
    assert openset.load(tmp_path / "detector.npz").share_ == expected > 0
