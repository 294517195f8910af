import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from noisy_sed.label_quality.estimation import find_label_issues
from noisy_sed.linalg.kernel_ridge import CrossValidatedKernelRidge
from tests.label_quality.clusters import generate_clusters


def find_issues_in_clusters(true_labels, labels, groups=None):
    descriptors, embeddings = generate_clusters(true_labels), [generate_clusters(true_labels, seed=1)]
    return find_label_issues(
        descriptors, embeddings, labels, groups or [""] * len(labels), np.arange(len(labels)) % 7 > 0
    )


def find_issues_from_descriptors(descriptors, labels, **options):
    return find_label_issues(descriptors, [], labels, [""] * len(labels), np.ones(len(labels), bool), **options)


@pytest.mark.parametrize("clip_count", [400, 1500])  # below and above the number of landmarks
def test_mislabelled_and_out_of_vocabulary_clips_are_distinguished_and_counted(clip_count):
    indices = np.arange(clip_count)
    labels = indices % 5
    true_labels = np.select([indices < 0.1 * clip_count, indices < 0.3 * clip_count], [(labels + 2) % 5, -1], labels)
    issues = find_issues_in_clusters(true_labels, labels)
    assert roc_auc_score(true_labels != labels, issues.posterior.error_probabilities) > 0.97
    assert issues.posterior.error_probabilities.mean() == pytest.approx(0.3, abs=0.06)
    assert np.mean((issues.suggested_classes == true_labels)[issues.issue_types == "mislabelled"]) > 0.9
    assert np.mean(issues.issue_types[(true_labels != labels) & (true_labels >= 0)] == "mislabelled") > 0.8
    assert np.mean(true_labels[issues.issue_types == "out_of_vocabulary"] < 0) > 0.9


@pytest.mark.parametrize("class_sizes", [(100, 100, 100), (300, 100, 10), (50, 50)])
@pytest.mark.parametrize("has_one_group_per_class", [False, True])
def test_correct_labels_are_not_flagged(class_sizes, has_one_group_per_class):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    groups = [f"recording {label}" for label in labels] if has_one_group_per_class else None
    assert np.mean(find_issues_in_clusters(labels, labels, groups).issue_types != "ok") < 0.01


@pytest.mark.parametrize("has_clean_validation", [False, True])
def test_memorised_embeddings_do_not_mask_label_errors(has_clean_validation):
    labels, train_mask = np.arange(600) % 5, np.arange(600) % 7 > 0
    true_labels = np.where((np.arange(600) < 240) & (train_mask | (not has_clean_validation)), -1, labels)
    embeddings = generate_clusters(np.where(train_mask, labels, true_labels), seed=1, deviation=0.2)
    issues = find_label_issues(generate_clusters(true_labels), [embeddings], labels, [""] * 600, train_mask)
    assert issues.posterior.error_probabilities.mean() == pytest.approx(np.mean(true_labels < 0), abs=0.07)


def test_class_balancing_does_not_flag_majority_class():
    labels = np.repeat([0, 1], [570, 30])
    issues = find_issues_from_descriptors(generate_clusters(labels, deviation=2.5), labels)
    assert np.mean(issues.issue_types[:570] != "ok") < 0.01


def test_uninformative_features_flag_no_label_issues():
    labels = np.arange(600) % 5
    issues = find_issues_from_descriptors(generate_clusters(labels, deviation=100), labels)
    assert issues.reliability < 0.2
    assert (issues.issue_types == "ok").all()


def test_one_dimensional_features_are_compared_by_magnitude():
    labels = np.arange(300) % 4
    descriptors = np.float32(labels + np.random.default_rng(0).normal(0, 0.1, 300))[:, None]
    assert (find_issues_from_descriptors(descriptors, labels).issue_types == "ok").all()


@pytest.mark.parametrize(("group", "expected_issue_type"), [("recording", "out_of_vocabulary"), ("", "ok")])
def test_cross_validation_excludes_clips_of_same_group(group, expected_issue_type):
    labels = np.r_[np.arange(200) % 4, [0] * 12]
    vectors = np.r_[generate_clusters(labels[:200]), np.repeat(generate_clusters(np.array([-1]), seed=3), 12, 0)]
    issues = find_label_issues(vectors, [vectors], labels, [""] * 200 + [group] * 12, np.ones(212, bool))
    assert set(issues.issue_types[200:]) == {expected_issue_type}


@pytest.mark.parametrize("labels", [[0, 1], [0, 0, 1], [0] * 30 + [1]])
@pytest.mark.parametrize("is_constant", [False, True])
def test_degenerate_data_gives_valid_probabilities_and_no_confident_issue_in_small_class(labels, is_constant):
    labels = np.array(labels)
    vectors = generate_clusters(labels) * (not is_constant)
    issues = find_label_issues(vectors, [vectors], labels, [""] * len(labels), np.arange(len(labels)) > 0)
    assert ((issues.posterior.error_probabilities >= 0) & (issues.posterior.error_probabilities <= 1)).all()
    assert issues.issue_types[-1] in ("ok", "unsure")


def test_non_reference_labels_do_not_affect_training_posterior():
    labels, train_mask = np.arange(300) % 3, np.arange(300) < 240
    vectors, corrupted_labels = generate_clusters(labels, deviation=2.5), np.where(train_mask, labels, (labels + 1) % 3)

    def compute_error_probabilities(labels):
        issues = find_label_issues(vectors, [], labels, [""] * 300, train_mask, train_references_only=True)
        return issues.posterior.error_probabilities

    original, corrupted = compute_error_probabilities(labels), compute_error_probabilities(corrupted_labels)
    np.testing.assert_allclose(original[train_mask], corrupted[train_mask], atol=1e-4)
    assert corrupted[~train_mask].mean() > original[~train_mask].mean()


@pytest.mark.parametrize("verified_count", [45, 300])
def test_verified_labels_are_never_flagged_and_do_not_raise_noise_estimate_of_others(verified_count):
    true_labels, verified_mask = np.arange(300) % 5, np.arange(300) < verified_count
    labels = np.where(np.arange(300) < 45, (true_labels + 1 + np.arange(300) % 4) % 5, true_labels)
    descriptors = generate_clusters(true_labels)
    assert np.mean(find_issues_from_descriptors(descriptors, labels).issue_types[:45] != "ok") > 0.9
    issues = find_issues_from_descriptors(descriptors, labels, verified_mask=verified_mask)
    assert not issues.posterior.error_probabilities[verified_mask].any()
    assert set(issues.issue_types[verified_mask]) == {"ok"}
    assert set(issues.suggested_classes[verified_mask]) == {-1}
    assert issues.posterior.error_probabilities.mean() < 0.03


def test_verified_clips_have_one_hot_targets_in_every_round(monkeypatch):
    true_labels, verified_mask = np.arange(150) % 3, np.arange(150) < 6
    labels = np.where(np.arange(150) < 12, (true_labels + 1) % 3, true_labels)
    round_targets, predict = [], CrossValidatedKernelRidge.predict

    def record_targets(regressor, targets):
        round_targets.append(targets[np.arange(150), labels])
        return predict(regressor, targets)

    monkeypatch.setattr(CrossValidatedKernelRidge, "predict", record_targets)
    find_issues_from_descriptors(generate_clusters(true_labels), labels, verified_mask=verified_mask)
    assert (np.array(round_targets)[:, :6] == 1).all()
    assert round_targets[-1][6:12].mean() < 0.5


@pytest.mark.parametrize("class_fractions", [(0.8, 0.1, 0.1), (0.9, 0.1), (0.6, 0.2, 0.1, 0.05, 0.05)])
@pytest.mark.parametrize("size", [8, 128])
def test_random_vectors_with_uneven_classes_change_no_label(class_fractions, size):
    rng = np.random.default_rng(0)
    labels = rng.choice(len(class_fractions), 200, p=class_fractions)
    issues = find_issues_from_descriptors(np.float32(rng.normal(size=(200, size))), labels)
    assert (issues.issue_types == "ok").all()


def test_correct_labels_of_overlapping_classes_are_not_changed():
    labels = np.arange(900) % 6
    deviations = np.where(labels < 3, 1, 5)[:, None]
    centres = generate_clusters(labels, deviation=0)
    descriptors = np.float32(centres + deviations * (generate_clusters(labels) - centres))
    assert np.mean(np.isin(find_issues_from_descriptors(descriptors, labels).issue_types, ("ok", "unsure"))) > 0.99
