import flax.linen as nn
import jax
import pytest
from numpy.testing import assert_array_equal

from noisy_sed.ops.pooling import apply_max_pool
from tests.ops.comparison import compute_value_and_gradients, generate_normal


@pytest.mark.parametrize(("window", "padding"), [((4, 2), "VALID"), ((2, 2), "SAME")])
@pytest.mark.parametrize("size", [(8, 6), (9, 7)])
def test_max_pool_matches_flax(window, padding, size):
    x = generate_normal(2, *size, 3) - 5  # negative, so that padding with zeros would fail
    expected = compute_value_and_gradients(lambda x: nn.max_pool(x, window, window, padding), x)
    actual = compute_value_and_gradients(lambda x: apply_max_pool(x, window, padding), x)
    jax.tree.map(assert_array_equal, actual, expected)


def test_tied_maxima_receive_gradient_once():
    x = generate_normal(2, 8, 6, 3).round().clip(max=0)
    pooled, (gradient,) = compute_value_and_gradients(lambda x: apply_max_pool(x, (4, 2), "VALID"), x)
    assert_array_equal(gradient.reshape(2, 2, 4, 3, 2, 3).sum((2, 4)), generate_normal(*pooled.shape))
    assert not gradient[x < pooled.repeat(4, 1).repeat(2, 2)].any()
