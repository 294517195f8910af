import numpy as np
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import normalize

from noisy_sed.linalg.kernel_ridge import CrossValidatedKernelRidge, KernelRidgeClassifier
from tests.label_quality.clusters import generate_clusters


def test_out_of_fold_predictions_match_scikit_learn_and_folds_do_not_split_groups():
    labels, groups = np.arange(120) // 40, np.arange(120) // 3
    vectors, targets = normalize(generate_clusters(labels)), np.eye(3, dtype=np.float32)[labels]
    regressor = CrossValidatedKernelRidge(vectors, labels, groups)
    predictions = regressor.predict(targets)
    assert all(len(set(regressor.folds[groups == group])) == 1 for group in groups)
    for fold_index in (0, 13):
        fold_mask = regressor.folds == fold_index
        reference = KernelRidge(alpha=0.45, kernel="rbf", gamma=0.55).fit(vectors[~fold_mask], targets[~fold_mask])
        np.testing.assert_allclose(predictions[fold_mask], reference.predict(vectors[fold_mask]), atol=1e-3)


def test_class_scores_match_scikit_learn():
    labels = np.arange(60) % 3
    vectors, queries = normalize(generate_clusters(labels)), normalize(generate_clusters(labels, seed=1))
    targets = np.eye(3)[labels] * (np.arange(60) >= 6)[:, None]  # the first 6 are out of distribution
    expected = KernelRidge(alpha=0.2, kernel="rbf", gamma=0.75).fit(vectors, targets).predict(queries)
    actual = KernelRidgeClassifier.fit(vectors, targets).compute_class_scores(queries)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
