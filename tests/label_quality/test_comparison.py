import numpy as np

from noisy_sed.label_quality.comparison import RepresentationScorer, is_better, sample_clips
from noisy_sed.label_quality.feature_space import FeatureNormaliser
from tests.label_quality.clusters import generate_clusters


def normalise_vectors(vectors):
    return FeatureNormaliser.fit(vectors).transform(vectors)


def test_informative_vectors_beat_vectors_that_identify_only_groups():
    rng, groups = np.random.default_rng(0), np.arange(200) // 5
    true_labels = groups % 4
    labels = np.where(rng.random(200) < 0.3, rng.integers(4, size=200), true_labels)
    scorer = RepresentationScorer(labels, groups.astype(str))
    class_scores = scorer.compute_clip_scores(normalise_vectors(generate_clusters(true_labels)))
    group_scores = scorer.compute_clip_scores(normalise_vectors(np.float32(rng.normal(size=(40, 32)))[groups]))
    assert group_scores.mean() < 0.05
    assert is_better(class_scores, group_scores, 2)
    assert not is_better(class_scores, class_scores, 0)


def test_sample_reduces_large_classes_first():
    labels = np.repeat([0, 1, 2], [500, 10, 300])
    assert np.bincount(labels[sample_clips(labels, 110)]).tolist() == [50, 10, 50]
    assert sample_clips(labels, 1000).tolist() == list(range(810))


def test_sample_of_many_classes_has_twenty_clips_of_each_that_it_includes():
    labels = np.arange(6000) % 200
    assert np.unique(labels[sample_clips(labels, 100)], return_counts=True)[1].tolist() == [20] * 5
