import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from noisy_sed.errors import InputError
from noisy_sed.openset import KSE, Projection, kse, read_vectors
from noisy_sed.openset.ks import exact, kernels
from noisy_sed.openset.ks.bounds import LowerBounds
from noisy_sed.openset.ks.exact import ClassScorer
from tests.openset.ks.helpers import compute_scipy_kse, compute_within_class_distances, draw_class

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:scipy")  # p-values of tiny samples


def compute_reference_kse(queries, members):
    """Evaluates the definition at every point of both samples. SciPy is slower, as it also computes p-values."""
    distances = np.sort(cdist(queries, members))
    total = np.zeros(len(queries))
    for member_distances in np.sort(compute_within_class_distances(members)):
        for index, row in enumerate(distances):
            points = np.append(row, member_distances)
            total[index] += np.abs(
                row.searchsorted(points, "right") / len(row)
                - member_distances.searchsorted(points, "right") / len(member_distances)
            ).max()
    return total / len(members)


@given(draw_class(), st.booleans())
def test_kse_matches_scipy(data, one_sided):
    queries, members = data
    for batch in (queries, queries[1:]):  # without the member there may be no ties, which is a separate kernel
        expected = compute_scipy_kse(batch, members, one_sided)
        np.testing.assert_allclose(kse(batch, members, one_sided=one_sided), expected, atol=1e-12)


NON_CPU_DEFAULT_DEVICE_SCRIPT = """
import jax
from noisy_sed.openset import KSE
from noisy_sed.openset.ks import kernels

def log_device(kernel):
    def call_kernel(*arguments):
        print(kernel.__name__, (result := kernel(*arguments)).device.id)
        return result
    setattr(kernels, kernel.__name__, call_kernel)

log_device(kernels.sum_statistics)
log_device(kernels.sum_lower_bounds)
jax.config.update("jax_default_device", jax.devices()[1])
KSE(calibrated=True).fit([[0.0], [1.0], [3.0]]).score_samples([[2.5]])
"""


def test_cpu_kernels_do_not_use_default_device():
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}  # the second device emulates a GPU
    output = subprocess.check_output([sys.executable, "-c", NON_CPU_DEFAULT_DEVICE_SCRIPT], env=env, text=True)
    assert set(output.splitlines()) == {"sum_statistics 0", "sum_lower_bounds 0"}


def test_missing_cpu_backend_raises_input_error(monkeypatch):
    devices = jax.local_devices
    monkeypatch.setattr(jax, "local_devices", lambda backend: devices(backend="absent"))
    with pytest.raises(InputError, match="JAX_PLATFORMS"):
        kse([[2.0]], [[0.0], [1.0]])


@given(draw_class(min_size=3), st.booleans())
def test_left_out_kse_matches_class_without_member(data, one_sided):
    members = data[1]
    expected = [kse(members[[i]], np.delete(members, i, 0), one_sided=one_sided)[0] for i in range(len(members))]
    np.testing.assert_allclose(ClassScorer(members, one_sided).left_out_scores, expected, atol=1e-12)


@settings(max_examples=100)
@given(draw_class(), st.booleans(), st.sampled_from([0, 10, 1e4]))
def test_lower_bounds_never_exceed_score(data, one_sided, offset):
    queries, members = (np.pad(array, ((0, 0), (0, 5 - array.shape[1]))) for array in data)
    scorer = ClassScorer(members, one_sided)
    bounds = LowerBounds([scorer, ClassScorer(members + offset * scorer.radius, one_sided)])
    lower_bounds = bounds.compute_bounds(0, bounds.prepare_batches(queries), len(queries))
    assert (lower_bounds <= scorer.compute_scores(queries)).all()


@pytest.mark.parametrize("is_x64", [False, True])
def test_kse_matches_worked_example(is_x64):
    # B is {1, 3}, {1, 2} and {2, 3}; A is {1, 1, 2}; the statistics are 1/2, 1/6 and 2/3.
    with jax.enable_x64(is_x64):
        assert kse([[2.0]], [[0.0], [1.0], [3.0]]) == pytest.approx([(1 / 2 + 1 / 6 + 2 / 3) / 3])


@pytest.mark.parametrize("size", [64, 65, 320, 321])
def test_kse_is_exact_at_compiled_shape_boundaries(size):
    points = np.random.default_rng(size).normal(size=(size + 2, 4))
    np.testing.assert_allclose(
        kse(points[-3:], points[:size]), compute_reference_kse(points[-3:], points[:size]), atol=1e-12
    )


def test_large_class_matches_closed_form():
    # On 0 and 1, with fractions 0.6 and 0.4, every ECDF has one step, so the result has a closed form.
    members = np.repeat([0.0, 1.0], [3000, 2000])[:, None]
    expected = 0.6 * abs(0.6 - 2999 / 4999) + 0.4 * abs(0.6 - 1999 / 4999)
    assert kse([[0.0], [9.0]], members) == pytest.approx([expected, 1], abs=1e-12)


def test_blocks_and_batches_do_not_change_scores(monkeypatch):
    points = np.random.default_rng(0).normal(size=(340, 3)).round(1)
    queries, members = points[40:], points[:50]
    unblocked = ClassScorer(members, False)
    expected = unblocked.compute_scores(queries), unblocked.left_out_scores
    monkeypatch.setattr(exact, "_SHAPES", [(64, 16, 1024)])
    monkeypatch.setattr(exact, "_DISTANCES_PER_CHUNK", 1500)
    blocked = ClassScorer(members, False)
    np.testing.assert_array_equal(blocked.compute_scores(queries), expected[0])
    np.testing.assert_array_equal(blocked.left_out_scores, expected[1])


def test_different_class_sizes_reuse_compilation():
    points = np.random.default_rng(0).normal(size=(100, 3))
    kse(points[-5:], points[:10])
    compilation_count = kernels.sum_statistics._cache_size()
    for size in range(2, 64, 7):
        kse(points[size:], points[:size])
    assert kernels.sum_statistics._cache_size() == compilation_count


@pytest.mark.parametrize("options", [{}, {"one_sided": True}, {"calibrated": True}])
def test_pruned_minimum_matches_exhaustive_minimum(options):
    rng = np.random.default_rng(1)
    labels = np.repeat(np.arange(8), rng.integers(5, 60, 8))
    train, queries = rng.normal(size=(len(labels), 5)), rng.normal(size=(300, 5)) * 1.5
    detector = KSE(**options).fit(train, labels)
    np.testing.assert_allclose(
        -detector.score_samples(queries), detector.compute_class_scores(queries).min(axis=1), atol=2e-9
    )


def test_calibration_reduces_class_size_bias():
    rng = np.random.default_rng(0)
    train, labels, queries = (rng.normal(size=(66, 5)), np.repeat([0, 1], [6, 60]), rng.normal(size=(200, 5)))
    raw, calibrated = (KSE(calibrated=flag).fit(train, labels).compute_class_scores(queries) for flag in (False, True))
    left_out = [compute_scipy_kse(train[[i]], np.delete(train[:6], i, 0))[0] for i in range(6)]
    np.testing.assert_allclose(calibrated[:, 0], (raw[:, 0] - np.mean(left_out)) / np.std(left_out))
    assert (raw.argmin(axis=1) == 1).mean() > (calibrated.argmin(axis=1) == 1).mean()


def test_saturated_scores_rank_by_distance():
    members = np.random.default_rng(0).normal(size=(20, 5))
    scores = -KSE().fit(members).score_samples(np.outer([30, 60, 90], np.ones(5)))
    assert 1 < scores[0] < scores[1] < scores[2] < 1 + 1e-9


def test_subsampling_requires_max_members():
    points = np.random.default_rng(0).normal(size=(60, 5))
    detector = KSE(max_members=20).fit(points[:50])
    (member_rows,) = detector.members_
    assert len(member_rows) == 20
    assert len(KSE().fit(points[:50]).members_[0]) == 50
    np.testing.assert_allclose(
        -detector.score_samples(points[50:]), compute_reference_kse(points[50:], points[member_rows]), atol=2e-9
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kse([[0.0]], [[1.0]]), "1 vector, and KSE requires at least 2"),
        (lambda: KSE().fit([[0], [1], [2]], ["a", "a", "b"]), "class 'b' has 1 vector"),
        (lambda: KSE(calibrated=True).fit([[0], [1]]), "at least 3"),
        (lambda: kse([[0.0]], np.zeros((10_001, 1))), "limit is 10,000"),
        (lambda: kse([[np.nan]], [[0], [1]]), "queries, row 0: .* NaN"),
        (lambda: kse([[0, 0]], [[0], [1]]), "expected 1 dimensions, as in training, got 2"),
        (lambda: kse([0, 0], [[0], [1]]), "shape"),
    ],
)
def test_invalid_input_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_detector_matches_reference_on_real_ivectors(shared_data):
    train = read_vectors(shared_data / "speech_ivectors/train.tsv", labelled=True)
    projection = Projection(("wccn", "lda", "length")).fit(train.vectors, train.labels)
    members = projection.transform(train.vectors)
    queries = projection.transform(read_vectors(shared_data / "speech_ivectors/dev.tsv").vectors[:4])
    expected = np.min(
        [compute_reference_kse(queries, members[train.labels == name]) for name in set(train.labels)], axis=0
    )
    np.testing.assert_allclose(-KSE().fit(members, train.labels).score_samples(queries), expected, atol=1e-12)
