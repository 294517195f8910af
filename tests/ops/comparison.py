"""Compares an implementation with its reference, in value and gradient."""

import jax
import numpy as np
from numpy.testing import assert_allclose

from noisy_sed.ops.backend import Numerics

CPU_NUMERICS = Numerics(cpu_kernels=True)


def generate_normal(*shape):
    """Returns standard normal float32 values that depend only on `shape`."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def compute_value_and_gradients(function, *args, numerics=CPU_NUMERICS):
    """Returns `function(*args)`, and its vector-Jacobian product with a fixed random cotangent."""

    def compute_vjp(*args):
        value, pullback = jax.vjp(function, *args)
        return value, pullback(jax.tree.map(lambda leaf: generate_normal(*leaf.shape).astype(leaf.dtype), value))

    return numerics.jit(compute_vjp)(*args)


def assert_trees_close(actual, expected, tolerance):
    """`tolerance` is relative to each leaf's maximum magnitude, or to 1% of the tree's if that is larger."""
    min_scale = max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected)) / 100

    def assert_leaves_close(path, actual_leaf, expected_leaf):
        scale = max(np.abs(expected_leaf).max(), min_scale)
        assert_allclose(actual_leaf, expected_leaf, rtol=0, atol=tolerance * scale, err_msg=jax.tree_util.keystr(path))

    jax.tree.map_with_path(assert_leaves_close, actual, expected)
