import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from noisy_sed.execution.loader import DeviceBatches
from noisy_sed.execution.sharding import Replicated, SeedSharding
from noisy_sed.label_quality.posterior import LabelPosterior
from noisy_sed.methods import LOSSES, Method
from noisy_sed.methods.losses import Loss
from noisy_sed.training.step import StepInputs
from tests.training.helpers import FRAMES, STANDARDISATION, LinearModel, create_hyperparameters, create_step_builder

# 4 steps of 8 examples and their partners. The last step is padding.
RNG = np.random.default_rng(0)
BATCHES = DeviceBatches(FRAMES, RNG.integers(184, size=(4, 2, 8), dtype=np.int32), np.int32(3))
EXAMPLE_WEIGHTS = RNG.random((4, 8), np.float32)
INPUTS = StepInputs(
    labels=RNG.integers(3, size=(4, 2, 8), dtype=np.int32),
    clip_indices=RNG.integers(5, size=(4, 2, 8), dtype=np.int32),
    weights=np.stack([EXAMPLE_WEIGHTS, 1 - EXAMPLE_WEIGHTS], 1),
)
# Their first step, without partners.
SINGLE_BATCH = DeviceBatches(FRAMES, BATCHES.start_rows[:1, :1], 1)
SINGLE_INPUTS = jax.tree.map(lambda values: values[:1, :1], INPUTS)

BUILTIN_LOSSES, LQ_INDEX = [LOSSES[name] for name in ("cce", "lq", "soft_lq")], 1
SMOOTHING_VALUES = {"eps": np.full(3, 0.3, np.float32), "prior": np.full(3, 1 / 3, np.float32)}
DISCARDING_VALUES = {"m": 1.0, "percentile": 80.0, "verified_mask": np.zeros(5, bool)}
PAPER_METHOD_VALUES = {"smoothing": SMOOTHING_VALUES, "mixup": {}, "discard": DISCARDING_VALUES}
ALL_METHOD_VALUES = PAPER_METHOD_VALUES | {
    "augment": {"gain_db": 6.0, "shift_bands": 2},
    "relabel": {"posterior": LabelPosterior.from_clean_labels(5), "smoothing": SMOOTHING_VALUES},
    "prune": {},
}


def gather_standardised_patches(start_rows):
    return np.stack([(FRAMES[start : start + 16] / 2048 - 0.5) / 2 for start in start_rows])


def test_steps_with_smoothing_mixup_lq_and_discarding_equal_plain_loop():
    builder = create_step_builder(LinearModel(), BUILTIN_LOSSES, PAPER_METHOD_VALUES)
    initial_state = builder.create_train_state(0)
    hyperparameters = create_hyperparameters(PAPER_METHOD_VALUES, LQ_INDEX, q=0.7)
    state, outputs = jax.jit(builder.run_steps)(initial_state, STANDARDISATION, hyperparameters, BATCHES, INPUTS)

    def compute_losses(params, inputs, targets):
        normalised = (inputs - inputs.mean(0)) / np.sqrt(inputs.var(0) + 1e-5) * params["BatchNorm_0"]["scale"]
        logits = (normalised + params["BatchNorm_0"]["bias"]) @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"]
        return (1 - (jax.nn.softmax(logits) * targets).sum(1) ** 0.7) / 0.7

    def compute_objective(params, inputs, targets, keep_mask):
        return compute_losses(params, inputs, targets)[keep_mask].mean()

    params, optimiser = initial_state.variables["params"], optax.adam(0.01)
    optimiser_state, batch_means = optimiser.init(params), []
    for step in range(3):
        weights = EXAMPLE_WEIGHTS[step][:, None]
        examples, partners = (gather_standardised_patches(rows).mean(1) for rows in BATCHES.start_rows[step])
        inputs = weights * examples + (1 - weights) * partners
        example_targets, partner_targets = 0.7 * np.eye(3)[INPUTS.labels[step]] + 0.1
        targets = weights * example_targets + (1 - weights) * partner_targets
        losses = compute_losses(params, inputs, targets)
        keep_mask = losses <= np.percentile(losses, 80, method="lower")
        assert_allclose(outputs.losses[step], losses, atol=1e-5)
        assert_array_equal(outputs.keep_mask[step], keep_mask)
        gradients = jax.grad(compute_objective)(params, inputs, targets, keep_mask)
        updates, optimiser_state = optimiser.update(gradients, optimiser_state)
        params = optax.apply_updates(params, updates)
        batch_means.append(inputs.mean(0))
    jax.tree.map(lambda *pair: assert_allclose(*pair, atol=1e-5), state.variables["params"], params)
    debiased_mean = np.average(batch_means, 0, weights=[0.81, 0.9, 1])  # the initial value has no weight
    assert_allclose(state.variables["batch_stats"]["BatchNorm_0"]["mean"], debiased_mean, atol=1e-5)


def test_l2_penalises_only_last_dense_kernels_and_first_batch_statistics_are_unbiased():
    builder = create_step_builder("baseline", [Loss(lambda logits, targets: 0 * logits[:, 0])])
    initial_state = jax.jit(builder.create_train_state)(0)
    run_steps = builder.classifier.numerics.jit(builder.run_steps)
    state, _ = run_steps(initial_state, STANDARDISATION, create_hyperparameters({}), SINGLE_BATCH, SINGLE_INPUTS)
    for layer, params in initial_state.variables["params"].items():
        for name, values in params.items():
            # Adam's first moment is 0.1 times the gradient, which is 2 * l2 * kernel.
            expected = 0.1 * 0.2 * values if (layer, name) in {("hidden", "kernel"), ("logits", "kernel")} else 0
            assert_allclose(state.optimiser_state["adam"].mu[layer][name], expected, atol=1e-7)
    statistics = state.variables["batch_stats"]["BatchNorm_0"]
    inputs = gather_standardised_patches(BATCHES.start_rows[0, 0])
    assert_allclose([statistics["mean"][0], statistics["var"][0]], [inputs.mean(), inputs.var()], atol=1e-4)


def compute_nans(values):
    """Returns NaN shaped like `values`. Its derivative is NaN too, so a cotangent of 0 does not cancel it."""
    return jnp.sqrt(-1 - values**2)


class NanMethod(Method):
    """Corrupts the result of every traced hook that leads to the gradient."""

    @staticmethod
    def augment_features(key, features, values):
        return compute_nans(features)

    @staticmethod
    def transform_batch(key, batch, values):
        return batch._replace(inputs=compute_nans(batch.inputs), targets=compute_nans(batch.targets))

    @staticmethod
    def transform_losses(losses, logits, batch, values):
        return compute_nans(losses) + compute_nans(logits).sum(1)

    @staticmethod
    def select_examples(losses, batch, values):
        return jnp.arange(len(losses)) < 2


def test_inactive_method_and_unselected_loss_with_nan_do_not_affect_gradients():
    reference_builder = create_step_builder(LinearModel(), [LOSSES["cce"]])
    nan_loss = Loss(lambda logits, targets: compute_nans(logits).sum(1))
    nan_builder = dataclasses.replace(reference_builder, losses=[LOSSES["cce"], nan_loss], methods={"nan": NanMethod})
    initial_state, run_nan_steps = reference_builder.create_train_state(0), jax.jit(nan_builder.run_steps)

    def run_step(run_steps, loss_index=0, is_active=False):
        hyperparameters = create_hyperparameters({"nan": {}}, loss_index)
        hyperparameters = hyperparameters._replace(method_is_active={"nan": np.bool_(is_active)})
        return run_steps(initial_state, STANDARDISATION, hyperparameters, SINGLE_BATCH, SINGLE_INPUTS)

    # The state includes Adam's first moment, which is proportional to the gradient.
    expected = run_step(jax.jit(reference_builder.run_steps))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected))
    jax.tree.map(lambda *pair: assert_allclose(*pair, rtol=1e-6, atol=1e-7), run_step(run_nan_steps), expected)
    for state, _ in (run_step(run_nan_steps, loss_index=1), run_step(run_nan_steps, is_active=True)):
        assert np.isnan(state.optimiser_state["adam"].mu["Dense_0"]["kernel"]).all()


@pytest.mark.parametrize("model_name", ["baseline", "dense", "compact"])
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_step_lowers_for_accelerators_with_bfloat16_convolutions(model_name, platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    builder = create_step_builder(model_name, BUILTIN_LOSSES, ALL_METHOD_VALUES)
    state = jax.eval_shape(builder.create_train_state, 0)
    hyperparameters = create_hyperparameters(ALL_METHOD_VALUES, LQ_INDEX, q=0.7)
    export_steps = jax.export.export(builder.classifier.numerics.jit(builder.run_steps), platforms=[platform])
    exported = export_steps(state, STANDARDISATION, hyperparameters, BATCHES, INPUTS)
    convolutions = [line for line in exported.mlir_module().splitlines() if "stablehlo.convolution" in line]
    assert convolutions
    assert all("xbf16>" in line and "xf32>" not in line for line in convolutions)
    assert "f64" not in exported.mlir_module()
    assert jnp.bfloat16 not in [output.dtype for output in exported.out_avals]


@pytest.mark.parametrize(("model_name", "slots_per_device"), [("baseline", 2), ("dense", 1)])
def test_sharded_step_lowers_for_64_tpu_chips_without_collectives(model_name, slots_per_device, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    mesh = AbstractMesh((64,), ("seeds",), axis_types=(AxisType.Auto,))
    sharding = SeedSharding(mesh, slots_per_device)
    builder = create_step_builder(model_name, BUILTIN_LOSSES, ALL_METHOD_VALUES)

    def add_slot_axis(leaf):
        shape = sharding.slot_count, *leaf.shape
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=NamedSharding(mesh, PartitionSpec("seeds")))

    hyperparameters = create_hyperparameters(ALL_METHOD_VALUES, LQ_INDEX, q=0.7)
    shapes = jax.eval_shape(lambda: (builder.create_train_state(0), STANDARDISATION, hyperparameters, BATCHES, INPUTS))
    *arguments, batches, inputs = jax.tree.map(add_slot_axis, shapes)
    frames = Replicated(jax.ShapeDtypeStruct(FRAMES.shape, FRAMES.dtype, sharding=sharding.replicated_sharding))
    traced = jax.jit(sharding.map_over_slots(builder.run_steps)).trace(
        *arguments, batches._replace(frames=frames), inputs
    )
    module_text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "mhlo.num_partitions = 64" in module_text
    assert "manual_computation" in module_text  # so the partitioner cannot insert collectives later
    assert "stablehlo.convolution" in module_text
    assert not re.search("all_reduce|all_gather|all_to_all|collective_|reduce_scatter", module_text)
