import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from noisy_sed.models.layers import BatchNorm, HalfDropout
from tests.ops.comparison import assert_trees_close, compute_value_and_gradients, generate_normal


@pytest.mark.parametrize("train", [True, False])
def test_pooled_batch_norm_matches_flax_with_negative_scales(train):
    params = {"scale": np.float32([1.5, -0.7, -2, 0.1]), "bias": generate_normal(4)}
    batch_stats = {"mean": generate_normal(4) / 2, "var": np.float32([1, 2, 0.5, 3])}

    def apply_fused(params, x, input_bias):
        variables = {"params": params, "batch_stats": batch_stats}
        return BatchNorm((4, 2)).apply(variables, x, input_bias, train=train, mutable="batch_stats")

    def apply_reference(params, x, input_bias):
        variables = {"params": params, "batch_stats": batch_stats}
        y, mutated = nn.BatchNorm(not train, epsilon=1e-3).apply(variables, x + input_bias, mutable="batch_stats")
        return nn.max_pool(y, (4, 2), (4, 2)), mutated

    args = params, generate_normal(3, 9, 7, 4), np.float32([1, -1, 0, 2])
    expected = compute_value_and_gradients(apply_reference, *args)
    assert_trees_close(compute_value_and_gradients(apply_fused, *args), expected, 1e-4)


def test_dropout_keeps_values_independently_with_probability_half_and_rescales():
    outputs = np.asarray(HalfDropout().apply({}, jnp.ones((4000, 70)), train=True, rngs={"dropout": jax.random.key(0)}))
    assert set(np.unique(outputs)) == {0, 2}
    assert_allclose(outputs.mean(0), 1, atol=0.08)
    assert_allclose(np.corrcoef(outputs.T), np.eye(70), atol=0.08)
