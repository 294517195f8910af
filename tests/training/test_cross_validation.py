import numpy as np

from noisy_sed.training.cross_validation import predict_out_of_fold
from tests.label_quality.clusters import generate_clusters


def test_every_class_of_three_clips_is_classified_without_test_clips():
    labels, splits = np.arange(32) % 8, np.repeat(["train", "validation", "test"], [23, 1, 8])
    descriptors = generate_clusters(labels, deviation=0.2)
    descriptors[24:] = np.nan
    assert predict_out_of_fold(descriptors, labels, np.full(32, ""), splits).tolist() == [*labels[:24], *[-1] * 8]


def test_duplicates_in_one_group_do_not_predict_each_other():
    recordings, splits = np.arange(200) // 2, np.full(200, "train")
    descriptors, labels = generate_clusters(np.full(100, -1))[recordings], recordings % 2
    assert np.mean(predict_out_of_fold(descriptors, labels, np.full(200, ""), splits) == labels) > 0.95
    assert np.mean(predict_out_of_fold(descriptors, labels, recordings.astype(str), splits) == labels) < 0.65
