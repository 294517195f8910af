import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score, pair_confusion_matrix

from noisy_sed.data import grouping
from noisy_sed.data.grouping import infer_groups


def generate_vectors(*factors, size=100):
    """Sums a random vector per value of each `(values, deviation)` of `factors`."""
    rng = np.random.default_rng(0)
    return np.float32(sum(rng.normal(0, scale, (values.max() + 1, size))[values] for values, scale in factors))


def compute_pair_recall(true_groups, groups):
    """Returns the fraction of the pairs within `true_groups` that are also within `groups`."""
    _, (missed_count, found_count) = pair_confusion_matrix(true_groups, groups)
    return found_count / (found_count + missed_count)


@pytest.mark.parametrize(("recording_count", "take_count"), [(12, 5), (12, 40), (150, 2)])
def test_takes_of_one_recording_are_one_group(recording_count, take_count):
    indices = np.arange(recording_count * take_count)
    labels = (recordings := indices // take_count) % 3
    groups = infer_groups(generate_vectors((labels, 1), (recordings, 1), (indices, 0.4)), labels)
    assert compute_pair_recall(recordings, groups) == 1
    assert groups.max() + 1 >= recording_count / 3


def test_speaker_is_one_group_across_classes_despite_wrong_labels():
    indices = np.arange(360)
    words, speakers = indices % 10, indices // 60
    labels = np.where(indices % 7 == 0, (words + 3) % 10, words)
    groups = infer_groups(generate_vectors((words, 2), (speakers, 0.7), (indices, 1)), labels)
    assert adjusted_rand_score(speakers, groups) > 0.6  # one group per speaker and word would give 0.14


def test_most_independent_clips_stay_ungrouped():
    labels = (indices := np.arange(300)) % 5
    assert infer_groups(generate_vectors((labels, 1), (indices, 1)), labels).max() > 240


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize("deviation", [0, 1e-3])
@pytest.mark.parametrize("class_count", [1, 2])
def test_no_group_has_over_a_third_of_a_class_of_identical_clips(size, deviation, class_count):
    labels = (indices := np.arange(60)) % 2
    groups = infer_groups(generate_vectors((labels % class_count, 1), (indices, deviation), size=size), labels)
    assert np.unique([groups, labels], axis=1, return_counts=True)[1].max() <= 10


def test_blocks_bound_the_distance_matrix_and_keep_most_takes_together(monkeypatch):
    monkeypatch.setattr(grouping, "_MAX_BLOCK_CLIPS", 200)
    row_counts, link_clusters = [], grouping._link_clusters
    monkeypatch.setattr(
        grouping, "_link_clusters", lambda matrix: row_counts.append(len(matrix)) or link_clusters(matrix)
    )
    labels = (recordings := (indices := np.arange(1200)) // 4) % 10
    groups = infer_groups(generate_vectors((labels, 1), (recordings, 1), (indices, 0.3)), labels)
    assert max(row_counts) <= 200
    assert compute_pair_recall(recordings, groups) > 0.85
