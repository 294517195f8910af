import numpy as np
import pytest
from scipy import stats
from sklearn import svm
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import polynomial_kernel
from sklearn.preprocessing import normalize

from noisy_sed import openset
from noisy_sed.errors import InputError

DETECTORS = [
    openset.KSE(),
    openset.KSE(one_sided=True, calibrated=True),
    openset.NearestNeighbours(),
    openset.ClassMean(),
    openset.OneClassSVM(),
    openset.RelativeMahalanobis(),
    openset.KernelRidgeDetector(),
    openset.Fusion([openset.KSE(), openset.NearestNeighbours()]),
    openset.Fusion([openset.SelfTraining(), openset.ClassMean()]),
    openset.SelfTraining(),
    openset.SelfTraining(landmarks=6),
]
for_each_detector = pytest.mark.parametrize("detector", DETECTORS, ids=lambda detector: type(detector).__name__)


@for_each_detector
def test_detector_follows_estimator_conventions(detector, splits, tmp_path):
    train, dev, test = splits
    with pytest.raises(NotFittedError):
        clone(detector).score_samples(test.vectors)
    fitted = clone(detector).fit(dev.vectors, dev.labels, train.vectors)
    fitted.score_samples(test.vectors)  # fills caches, which the second fit must discard
    scores = fitted.fit(train.vectors, train.labels.astype(object), dev.vectors).score_samples(test.vectors)
    assert roc_auc_score(test.labels != "out_of_set", scores) > 0.7
    np.testing.assert_array_equal(fitted.compute_outlier_scores(test.vectors), -scores)
    single_scores = [fitted.score_samples(test.vectors[[row]])[0] for row in range(3)]
    np.testing.assert_allclose(single_scores, scores[:3], atol=1e-10)
    assert fitted.score_samples(test.vectors[:0]).shape == (0,)
    assert fitted.left_out_scores().shape == train.labels.shape
    openset.save(fitted, tmp_path / "detector.npz")
    np.testing.assert_allclose(openset.load(tmp_path / "detector.npz").score_samples(test.vectors), scores, atol=1e-10)


@for_each_detector
@pytest.mark.parametrize("scale", [0, 1])
def test_rank_deficient_and_identical_vectors_give_finite_scores(detector, scale):
    vectors = np.random.default_rng(0).normal(size=(14, 30)) * scale
    fitted = clone(detector).fit(vectors[:9], np.arange(9) % 3, vectors[9:])
    assert np.isfinite(fitted.score_samples(vectors + 1)).all()


def test_class_mean_matches_worked_example():
    detector = openset.ClassMean().fit([[0, 0], [2, 0], [10, 10]], ["a", "a", "b"])
    assert detector.score_samples([[4, 4], [10, 9]]) == pytest.approx([-5, -1])


def test_one_class_svm_matches_scikit_learn(splits):
    train, _, test = splits
    centre, gamma = train.vectors.mean(axis=0), 1 / train.vectors.var(axis=0).sum()
    kernel = polynomial_kernel(np.vstack([train.vectors, test.vectors]) - centre, degree=3, gamma=gamma)
    kernel /= np.sqrt(np.outer(kernel.diagonal(), kernel.diagonal()))
    decision_values = []
    for label in set(train.labels):
        rows = np.flatnonzero(train.labels == label)
        model = svm.OneClassSVM(kernel="precomputed").fit(kernel[np.ix_(rows, rows)])
        decision_values.append(model.decision_function(kernel[len(train.ids) :, rows]) / (0.5 * len(rows)))
    scores = openset.OneClassSVM().fit(train.vectors, train.labels).score_samples(test.vectors)
    np.testing.assert_allclose(scores, np.max(decision_values, axis=0), atol=1e-4)


def test_kernel_ridge_detector_matches_scikit_learn(splits):
    train, _, test = splits
    detector = openset.KernelRidgeDetector().fit(train.vectors, train.labels)
    vectors, targets = normalize(train.vectors), np.eye(5).repeat(40, axis=0)
    reference = KernelRidge(alpha=0.2, kernel="rbf", gamma=0.75)
    expected = 1 - reference.fit(vectors, targets).predict(normalize(test.vectors)).max(axis=1)
    np.testing.assert_allclose(detector.compute_outlier_scores(test.vectors), expected, atol=1e-4)
    expected_left_out = reference.fit(vectors[1:], targets[1:]).predict(vectors[:1]).max() - 1
    assert detector.left_out_scores()[0] == pytest.approx(expected_left_out, abs=1e-4)


@pytest.mark.parametrize("detector", [openset.KSE(), openset.NearestNeighbours(), openset.ClassMean()])
def test_left_out_scores_match_refit(detector, splits):
    vectors, labels = splits[0].vectors, splits[0].labels
    left_out = clone(detector).fit(vectors, labels).left_out_scores()
    for row in (0, 77, 199):
        refitted = clone(detector).fit(np.delete(vectors, row, 0), np.delete(labels, row))
        assert left_out[row] == pytest.approx(refitted.score_samples(vectors[[row]])[0], abs=2e-9)


@pytest.mark.parametrize("first_class", [openset.NearestNeighbours, openset.SelfTraining])
def test_fusion_standardises_components_fitted_with_unlabelled(first_class, splits):
    train, dev, test = splits
    fit_arguments = train.vectors, train.labels, dev.vectors
    components = [first_class().fit(*fit_arguments), openset.ClassMean().fit(*fit_arguments)]
    first, second = (stats.zmap(part.score_samples(test.vectors), part.left_out_scores()) for part in components)
    fusion = openset.Fusion(components, [0.3, 0.7]).fit(*fit_arguments)
    np.testing.assert_allclose(fusion.score_samples(test.vectors), 0.3 * first + 0.7 * second)


def test_fusion_scores_unlabelled_leave_one_out(splits):
    train, dev, _ = splits
    fit_arguments = train.vectors, train.labels, dev.vectors
    component = openset.SelfTraining().fit(*fit_arguments)
    system = openset.OpenSetSystem(openset.Fusion([component]), (), openset.LinearBackend()).fit(*fit_arguments)
    expected = stats.zmap(component.unlabelled_scores_, component.left_out_scores())
    np.testing.assert_allclose(system.unlabelled_scores_, expected)


@pytest.mark.parametrize(
    ("detector_class", "limit"),
    [
        (openset.KSE, "200,000"),
        (openset.NearestNeighbours, "200,000"),
        (openset.OneClassSVM, "200,000"),
        (openset.KernelRidgeDetector, "24,576"),
    ],
)
def test_superlinear_detector_limits_training_size(detector_class, limit):
    rows = np.arange(200_001)
    with pytest.raises(InputError, match=f"200,001 training vectors, and the limit is {limit}"):
        detector_class().fit(rows[:, None], rows % 100)
