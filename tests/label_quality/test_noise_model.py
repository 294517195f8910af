import numpy as np
from scipy.optimize import check_grad

from noisy_sed.label_quality.noise_model import _compute_loss_and_gradient


def test_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    class_scores, log_likelihoods = rng.random((20, 4)), np.log(rng.random((20, 4)))
    gradient_error = check_grad(
        lambda coefficients: _compute_loss_and_gradient(coefficients, class_scores, log_likelihoods)[0],
        lambda coefficients: _compute_loss_and_gradient(coefficients, class_scores, log_likelihoods)[1],
        np.array([3.0, 1.0, 0.5, 0.1, -0.2, 0.3]),
    )
    assert gradient_error < 1e-4
