"""Compares each program with NumPy before its first use on a device, since a miscompilation raises no error."""

import logging
from collections.abc import Callable, Hashable

import jax
import numpy as np
from scipy.spatial.distance import cdist, pdist, squareform

logger = logging.getLogger(__name__)

_passed_programs: set[tuple[jax.Device, Hashable]] = set()
_failed_devices: set[jax.Device] = set()


def verify_program(program_key: Hashable, check_program: Callable[[], bool]) -> bool:
    """Returns whether the default device may run a program. One failure excludes the device, with a warning.

    Args:
      program_key: Identifies the compiled program, including its shapes.
      check_program: Runs that program, and returns whether it agrees with NumPy. Called once per key and device.
    """
    device = jax.device_put(np.int32(0)).device
    if device not in _failed_devices and (device, program_key) not in _passed_programs:
        try:
            reason = None if check_program() else "its scores differ from NumPy's"
        except jax.errors.JaxRuntimeError as error:
            reason = str(error)
        if reason is None:
            _passed_programs.add((device, program_key))
        else:
            _failed_devices.add(device)
            logger.warning(
                "KSE runs on the CPU, because device %s (%s) failed its self-check with jax %s: %s.",
                *(device, device.device_kind, jax.__version__, reason),
            )
    return device not in _failed_devices


def compute_reference_scores(queries: np.ndarray, members: np.ndarray, one_sided: bool) -> np.ndarray:
    """Returns the KSE of each query, by a search of each member's distances in turn."""
    size, distances = len(members), np.sort(cdist(queries, members))
    query_cdfs, totals = np.arange(size + 1) * (size - 1), np.zeros(len(queries), np.int64)
    for member_distances in np.sort(squareform(pdist(members)))[:, 1:]:
        gaps = size * member_distances.searchsorted(distances, "left") - query_cdfs[:-1]
        if not one_sided:
            gaps = np.maximum(gaps, query_cdfs[1:] - size * member_distances.searchsorted(distances, "right"))
        totals += gaps.max(axis=1)
    return totals / (size**2 * (size - 1))
