import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import plain_flax
from noisy_sed.models import MODELS, Numerics
from noisy_sed.models.layers import HalfDropout
from tests.ops.comparison import CPU_NUMERICS, assert_trees_close, compute_value_and_gradients, generate_normal


def bypass_dropout(method, args, kwargs, context):
    return args[0] if isinstance(context.module, nn.Dropout | HalfDropout) else method(*args, **kwargs)


def generate_variables(module, x):
    """Returns random variables unlike the initial ones: biases are non-zero, and a third of the scales are negative."""
    rng = np.random.default_rng(0)

    def generate_leaf(path, leaf):
        name = path[-1].key
        if name in ("scale", "var"):
            signs = np.where(np.arange(leaf.size) % 3 == 1, -1 if name == "scale" else 1, 1)
            return np.float32(rng.uniform(0.5, 1.5, leaf.shape) * signs)
        return np.float32(rng.normal(0, np.prod(leaf.shape[:-1]) ** -0.5 if name == "kernel" else 0.3, leaf.shape))

    return jax.tree.map_with_path(generate_leaf, jax.eval_shape(lambda: module.init(jax.random.key(0), x, False)))


@pytest.mark.parametrize(
    ("name", "parameter_count", "variable_count"), [("baseline", 531_238, 531_624), ("dense", 456_884, 458_358)]
)
def test_parameter_counts_match_fonseca_2019(name, parameter_count, variable_count):
    variables = jax.eval_shape(lambda: MODELS[name](20).init(jax.random.key(0), jnp.zeros((1, 100, 96, 1)), False))
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == parameter_count
    assert sum(leaf.size for leaf in jax.tree.leaves(variables)) == variable_count


@pytest.mark.parametrize("name", ["baseline", "dense", "compact"])
def test_model_matches_plain_flax_under_all_numerics(name):
    x, reference = generate_normal(3, 19, 10, 1), plain_flax.MODELS[name](4)
    variables = generate_variables(reference, x)

    def run_training(module, numerics):
        def apply_module(params):
            with nn.intercept_methods(bypass_dropout):
                return module.apply(variables | {"params": params}, x, True, mutable="batch_stats")

        return compute_value_and_gradients(apply_module, variables["params"], numerics=numerics)

    expected_value, expected_gradients = run_training(reference, Numerics())
    for numerics in (CPU_NUMERICS, Numerics()):
        value, gradients = run_training(MODELS[name](4, numerics), numerics)
        assert_trees_close(value, expected_value, 2e-4)
        assert_trees_close(gradients, expected_gradients, 2e-3)

    def run_inference(module, numerics):
        return numerics.jit(lambda variables: module.apply(variables, x, False))(variables)

    expected_outputs, bfloat16_numerics = run_inference(reference, Numerics()), Numerics(jnp.bfloat16)
    assert_trees_close(run_inference(MODELS[name](4, CPU_NUMERICS), CPU_NUMERICS), expected_outputs, 1e-4)
    bfloat16_outputs = run_inference(MODELS[name](4, bfloat16_numerics), bfloat16_numerics)
    assert bfloat16_outputs[0].dtype == jnp.float32
    assert_trees_close(bfloat16_outputs, expected_outputs, 0.05)
