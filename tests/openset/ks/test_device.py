"""The accelerator's path and the traced path. Without an accelerator, both run on the CPU device."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import kse_counts
from noisy_sed.errors import InputError
from noisy_sed.openset import KSE, kse
from noisy_sed.openset.ks import device, device_kernels, fixed_point, self_check, traced
from noisy_sed.openset.ks.exact import ClassScorer
from tests.openset.ks.helpers import compute_scipy_kse, draw_class

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:scipy")  # p-values of tiny samples


@pytest.fixture(scope="module", autouse=True)
def short_unrolling():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_kernels, "UNROLL", 2)  # compiles faster
        yield


@pytest.fixture(scope="class")
def accelerator():
    """Selects the accelerator's path, in one small shape that has two blocks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        patch.setattr(device, "_SHAPES", [(32, 16, 2, 16)])
        patch.setattr(device, "_DIMENSION_MULTIPLE", 8)
        patch.setattr(device, "_QUERY_ELEMENTS_PER_CHUNK", 256)
        yield


@pytest.fixture
def unchecked_device(monkeypatch):
    monkeypatch.setattr(self_check, "_passed_programs", set())
    monkeypatch.setattr(self_check, "_failed_devices", set())


def generate_classes(step=0.0):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(5), [3, 16, 17, 32, 9])
    train, queries = rng.normal(size=(len(labels), 5)), rng.normal(size=(40, 5)) * 1.5
    queries[-1] = 1e20
    return (
        ((train / step).round() * step, labels, (queries / step).round() * step) if step else (train, labels, queries)
    )


def compute_all_outputs(train, labels, queries):
    detector = KSE(calibrated=True).fit(train, labels)
    outputs = detector.score_samples(queries), detector.compute_class_scores(queries), detector.left_out_scores()
    return np.concatenate([output.ravel() for output in outputs])


@pytest.mark.usefixtures("accelerator")
class TestAcceleratorPath:
    @given(draw_class(), st.booleans())
    def test_scores_match_scipy(self, data, one_sided):
        queries, members = data
        scorer = ClassScorer(members, one_sided)
        scores, lower_bounds = (array[:, 1] for array in device.compute_scores([scorer] * 2, queries, one_sided))
        assert np.isnan(scores[0])  # a member has ties
        expected = compute_scipy_kse(queries, members, one_sided)
        np.testing.assert_allclose(scorer.fill_scores(scores, queries), expected, atol=1e-12)
        assert (lower_bounds <= scores).all()
        assert not self_check._failed_devices

    @pytest.mark.parametrize("step", [0, 0.1, 1])
    def test_detector_equals_cpu_path(self, step, monkeypatch):
        outputs = compute_all_outputs(*generate_classes(step))
        assert not self_check._failed_devices
        monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
        np.testing.assert_array_equal(outputs, compute_all_outputs(*generate_classes(step)))

    def test_bound_prunes_near_tie_in_other_class(self, monkeypatch):
        members = generate_classes()[0][:30, :1]
        diameter = np.ptp(members)
        query = [[members.min() - diameter]]  # one tie, with the largest distance in the class
        detector = KSE().fit(np.vstack([members, members + query]), np.repeat([0, 1], 30))
        assert np.isnan(detector._compute_device_scores(np.array(query)).values).tolist() == [[True, False]]
        monkeypatch.delattr(ClassScorer, "_launch_kernel")
        queries = np.vstack([query, members[:2] * 0.9 + query])
        np.testing.assert_allclose(-detector.score_samples(queries), compute_scipy_kse(queries, members + query))

    def test_data_without_ties_needs_no_cpu_kernel_or_new_compilation(self, monkeypatch):
        train, labels, queries = generate_classes()
        compute_all_outputs(train, labels, queries)
        compilation_count = device.sum_statistics._cache_size()
        monkeypatch.delattr(ClassScorer, "_launch_kernel")
        monkeypatch.delattr(KSE, "_lower_bounds")
        assert np.isfinite(compute_all_outputs(train[3:-2], labels[3:-2], queries[5:])).all()
        assert device.sum_statistics._cache_size() == compilation_count

    @pytest.mark.parametrize("scale", [1e-170, 1e-30, 1, 1e29])
    def test_near_ties_are_ranked_or_left_to_cpu(self, scale):
        members = generate_classes()[0][:20] * scale
        queries = members[0] * (1 + 10.0 ** -np.arange(6, 18)[:, None])
        scores = device.compute_scores([ClassScorer(members, False)] * 2, queries, False).values[:, 0]
        ranked_mask = ~np.isnan(scores)
        assert ranked_mask[:5].all() == (scale > 1e-100)
        assert not ranked_mask[-3:].any()
        np.testing.assert_allclose(scores[ranked_mask], compute_scipy_kse(queries, members)[ranked_mask], atol=1e-12)

    @pytest.mark.parametrize("fault", ["lost sign", "lost digits", "lost tie flag", "wrong class", "runtime error"])
    def test_faulty_device_is_named_once_and_not_used(self, fault, unchecked_device, monkeypatch, caplog):
        sum_statistics, unpack_digits, calls = device.sum_statistics, device.unpack_digits, []

        def run_faulty_kernel(*arguments):
            calls.append(fault)
            if fault == "runtime error":
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
            sums = np.array(sum_statistics(*arguments[:-1], fault == "lost sign"))
            sums[:, 2] *= fault != "lost tie flag"
            return sums[::-1] if fault == "wrong class" else sums

        monkeypatch.setattr(device, "sum_statistics", run_faulty_kernel)
        if fault == "lost digits":
            monkeypatch.setattr(
                device, "unpack_digits", lambda x: unpack_digits(x) * np.int8(np.arange(7)[:, None] > 3)
            )
        train, labels, queries = generate_classes()
        detector = KSE().fit(train, labels)
        scores = detector.compute_class_scores(queries)[:, 1]
        call_count = len(calls)
        expected = compute_scipy_kse(queries, train[labels == 1])
        np.testing.assert_allclose([scores, kse(queries, train[labels == 1])], [expected] * 2, atol=1e-12)
        assert len(calls) == call_count
        (message,) = caplog.messages
        assert f"device {jax.devices()[0]} ({jax.devices()[0].device_kind}) failed" in message

    def test_faulty_device_is_not_used_under_jit(self, unchecked_device, monkeypatch, caplog):
        monkeypatch.setattr(traced, "compute_scores", lambda queries, *_: jnp.zeros(len(queries)))
        train, _, queries = (array.astype(np.float32) for array in generate_classes())
        scores = jax.jit(jax.vmap(kse, (None, 0)))(queries, train[:20].reshape(2, 10, 5))
        np.testing.assert_allclose(scores[1], compute_scipy_kse(queries, train[10:20]), atol=1e-6)
        assert "failed its self-check" in caplog.text

    def test_traced_program_passes_self_check(self):
        assert traced.verify_device(one_sided=False)


@pytest.mark.parametrize("dimensions", [1, fixed_point.MAX_DIMENSIONS])
def test_distance_keys_match_python_integers(dimensions):
    vectors = np.random.default_rng(0).uniform(-1, 1, (4, dimensions)) / dimensions**0.5 / 2
    vectors[0], vectors[1] = 0, -(2.0**-55)  # every low digit is -128 or 127, which gives the largest sums
    words = np.zeros(vectors.shape, np.int64)
    fixed_point.encode_on_host(vectors, 0, words)
    digits = device.unpack_digits(words.view(np.uint32))
    high, low = (np.array(word).astype(object) for word in jax.jit(fixed_point.compute_distance_keys)(digits, digits))
    expected = ((words.astype(object)[:, None] - words.astype(object)) ** 2).sum(axis=-1) >> fixed_point.TRUNCATED_BITS
    np.testing.assert_array_equal(high * 2**32 + low, expected)


def test_programs_lower_for_tpu_without_64_bit_types_or_integer_abs():
    programs = [program[1:3] for program in kse_counts.list_device_programs()]
    sum_statistics, arguments = programs[-1]
    vectors = jax.ShapeDtypeStruct((700, 8), np.float32)
    for function, abstract_arguments in (
        *programs,
        (sum_statistics, (np.int32(0), *arguments[1:])),
        (kse, [vectors] * 2),
    ):
        module = jax.export.export(jax.jit(function), platforms=["tpu"])(*abstract_arguments).mlir_module()
        assert not re.search(r"(f64|i64)>", re.sub(r"<\{.*\}>", "", module))  # attributes are not computed
        assert not any("stablehlo.abs" in line and "i32>" in line for line in module.splitlines())


score_under_transformations = jax.jit(jax.vmap(kse))


@given(
    st.integers(0, 2**16), st.sampled_from([0, 1, 4]), st.sampled_from([1, 2**-40, 2**40]), st.sampled_from([0, 1e3])
)
def test_kse_under_jit_and_vmap_matches_scipy(seed, step, scale, offset):
    points = np.random.default_rng(seed).normal(size=(2, 12, 3)) * 2
    points = ((((points / step).round() * step if step else points) + offset) * scale).astype(np.float32)
    points[:, -1] *= 1e6
    queries, members = points[:, 7:], points[:, :9]
    expected = [compute_scipy_kse(*pair) for pair in zip(queries, members, strict=True)]
    np.testing.assert_allclose(score_under_transformations(queries, members), expected, atol=1e-6)


def test_traced_invalid_values_give_nan():
    queries, members = np.ones((2, 5, 3), np.float32), np.zeros((2, 9, 3), np.float32)
    queries[0, 0, 0], members[1, 0, 0] = np.nan, np.inf
    np.testing.assert_array_equal(score_under_transformations(queries, members), [[np.nan, 1, 1, 1, 1], [np.nan] * 5])


def test_traced_blocks_and_batches_match_scipy_in_float64(monkeypatch):
    monkeypatch.setattr(traced, "_MAX_BLOCK_SIZE", 16)
    monkeypatch.setattr(traced, "_LOOK_UPS_PER_BATCH", 2048)
    points = np.random.default_rng(0).integers(-3, 4, (25, 2))
    with jax.enable_x64():
        scores = jax.jit(lambda queries: kse(queries, points[:21], one_sided=True))(points[18:].astype(float))
    np.testing.assert_allclose(scores, compute_scipy_kse(points[18:], points[:21], one_sided=True), atol=1e-12)


def test_constants_are_scored_under_jit():
    assert jax.jit(lambda: kse([[2.0]], [[0.0], [1.0], [3.0]]))() == pytest.approx([4 / 9])


@pytest.mark.parametrize(("shape", "message"), [((1, 3), "1 vector"), ((4, 2), "equal dimensions"), ((3,), "shape")])
def test_traced_invalid_shape_raises_input_error(shape, message):
    with pytest.raises(InputError, match=message):
        jax.jit(kse)(np.zeros((2, 3)), np.zeros(shape))
