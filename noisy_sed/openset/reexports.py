"""Public names of `openset` that lower layers define. `lazy_loader` can export only from inside the package."""

from noisy_sed.io.vectors import read_vectors
from noisy_sed.metrics import OUT_OF_SET, det_curve, equal_error_rate, nist_cost

__all__ = ["OUT_OF_SET", "det_curve", "equal_error_rate", "nist_cost", "read_vectors"]
