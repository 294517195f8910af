import subprocess
import sys

import numpy as np
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from noisy_sed.linalg.kernel_ridge import ExactKernelRidge, LandmarkKernelRidge


def test_exact_solver_matches_scikit_learn():
    vectors, targets = np.random.default_rng(0).normal(size=(2, 40, 3))
    weights, left_out = ExactKernelRidge(vectors, 0.5, 0.1).solve(targets)
    reference = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5)
    np.testing.assert_allclose(weights, reference.fit(vectors, targets).dual_coef_, atol=1e-3)
    np.testing.assert_allclose(left_out[:1], reference.fit(vectors[1:], targets[1:]).predict(vectors[:1]), atol=1e-4)


def test_landmark_solver_matches_scikit_learn_on_approximate_kernel():
    vectors, targets = np.random.default_rng(0).normal(size=(2, 40, 3))
    landmarks = vectors[:9] + 0.1
    cross_kernel = rbf_kernel(vectors, landmarks, 0.5)
    low_rank = cross_kernel @ np.linalg.solve(rbf_kernel(landmarks, gamma=0.5) + 0.1 * np.eye(9), cross_kernel.T)
    kernel = np.where(np.eye(40), 1, low_rank)
    weights, left_out = LandmarkKernelRidge(vectors, landmarks, 0.5, 0.1).solve(targets)
    reference = KernelRidge(alpha=0.1, kernel="precomputed")
    np.testing.assert_allclose(cross_kernel @ weights, reference.fit(kernel, targets).predict(low_rank), atol=1e-4)
    expected = reference.fit(kernel[1:, 1:], targets[1:]).predict(kernel[:1, 1:])
    np.testing.assert_allclose(left_out[:1], expected, atol=1e-4)


def test_classifier_scores_without_scipy_or_scikit_learn():
    code = """
import sys, numpy as np
from noisy_sed.linalg.kernel_ridge import KernelRidgeClassifier
KernelRidgeClassifier(np.eye(2), np.eye(2)).compute_class_scores(np.eye(2))
print({"jax", "scipy", "sklearn"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_left_out_groups_match_refitted_scikit_learn():
    vectors, targets = np.random.default_rng(0).normal(size=(2, 40, 3))
    groups = np.r_[np.arange(36) % 6, 6:10]
    _, left_out = ExactKernelRidge(vectors, 0.5, 0.1).solve(targets, groups)
    reference = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5)
    expected = cross_val_predict(reference, vectors, targets, groups=groups, cv=LeaveOneGroupOut())
    np.testing.assert_allclose(left_out, expected, atol=1e-4)
