import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from noisy_sed.methods import cce_loss, lq_loss, soft_lq_loss

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(0, 3, (32, 5)).astype(np.float32)
PROBABILITIES = special.softmax(LOGITS.astype(float), 1)
ONE_HOT_TARGETS = np.eye(5)[RNG.integers(5, size=32)]
SOFT_TARGETS = RNG.dirichlet(np.ones(5), 32)


@pytest.mark.parametrize("targets", [ONE_HOT_TARGETS, SOFT_TARGETS], ids=["one_hot", "soft"])
@pytest.mark.parametrize("q", [0.1, 0.7, 1.0])
def test_losses_match_formulas(targets, q):
    assert_allclose(cce_loss(LOGITS, targets), -(targets * np.log(PROBABILITIES)).sum(1), atol=1e-5)
    assert_allclose(lq_loss(LOGITS, targets, q), (1 - (targets * PROBABILITIES).sum(1) ** q) / q, atol=1e-5)
    assert_allclose(soft_lq_loss(LOGITS, targets, q), (targets * (1 - PROBABILITIES**q)).sum(1) / q, atol=1e-5)


def test_lq_loss_matches_hand_computed_value():
    assert lq_loss(np.zeros(4), np.eye(4)[0], 0.5) == pytest.approx(1.0)  # (1 - sqrt(1/4)) / 0.5


def test_lq_loss_converges_to_cross_entropy_for_small_q():
    assert_allclose(lq_loss(LOGITS, ONE_HOT_TARGETS, 1e-6), cce_loss(LOGITS, ONE_HOT_TARGETS), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("loss_function", [lq_loss, soft_lq_loss])
def test_lq_gradient_equals_weighted_cross_entropy_gradient_and_is_finite(loss_function):
    compute_gradients = jax.jit(jax.vmap(jax.grad(loss_function), (0, 0, None)))
    weights = (ONE_HOT_TARGETS * PROBABILITIES).sum(1, keepdims=True) ** 0.7
    expected = weights * (PROBABILITIES - ONE_HOT_TARGETS)
    assert_allclose(compute_gradients(LOGITS, ONE_HOT_TARGETS, 0.7), expected, atol=1e-5)
    assert np.isfinite(compute_gradients(LOGITS * 1e4, ONE_HOT_TARGETS, 0.7)).all()


def test_bfloat16_inputs_give_float32_losses():
    assert lq_loss(jnp.bfloat16(LOGITS), jnp.bfloat16(ONE_HOT_TARGETS), 0.7).dtype == jnp.float32


def test_class_indices_as_targets_raise_value_error():
    with pytest.raises(ValueError, match="one_hot"):
        lq_loss(LOGITS[:5], np.arange(5), 0.7)
