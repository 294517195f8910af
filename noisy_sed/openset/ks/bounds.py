"""Lower bounds on KSE at a fraction of its cost, from the gaps between the ECDFs at a few distances.

They use float32 with a margin for its rounding error, so pruning a class by its bound never changes the result.
"""

from collections.abc import Sequence

import jax
import numpy as np

from noisy_sed.linalg.arrays import iterate_chunks, iterate_slices
from noisy_sed.openset.ks import kernels
from noisy_sed.openset.ks.exact import ClassScorer

_THRESHOLD_COUNT = 32
_SMALL_BATCH_SIZE, _LARGE_BATCH_SIZE = 256, 2048  # the two compiled shapes
_FLOAT32_EPS = float(np.finfo(np.float32).eps)


class LowerBounds:
    """Bounds the KSE against each of `scorers`. Queries are passed to JAX once, scaled by the radius of all classes."""

    def __init__(self, scorers: Sequence[ClassScorer]) -> None:
        self._scorers = scorers
        self._centre = np.mean([scorer.centre for scorer in scorers], axis=0)
        radii = [float(np.linalg.norm(scorer.centre - self._centre)) + scorer.radius for scorer in scorers]
        self._radius = max(radii) or 1.0
        self._tables: dict[int, tuple[np.ndarray | np.generic, ...]] = {}

    def prepare_batches(self, queries: np.ndarray) -> list[jax.Array]:
        """Returns `queries` scaled, padded and split into batches, for `compute_bounds`."""
        # A clipped query is still farther from every member than any class's diameter.
        scaled = np.clip((queries - self._centre) / self._radius, -4, 4)
        scaled = np.pad(scaled.astype(np.float32), ((0, -len(queries) % _SMALL_BATCH_SIZE), (0, 0)))
        head, tail = np.split(scaled, [len(scaled) // _LARGE_BATCH_SIZE * _LARGE_BATCH_SIZE])
        batches = [head[rows] for rows in iterate_slices(len(head), _LARGE_BATCH_SIZE)]
        return kernels.put_on_cpu(batches + [tail[rows] for rows in iterate_slices(len(tail), _SMALL_BATCH_SIZE)])

    def compute_bounds(self, class_index: int, batches: list[jax.Array], query_count: int) -> np.ndarray:
        """Returns a lower bound on the KSE against one class, for each of the `query_count` queries in `batches`."""
        scorer = self._scorers[class_index]
        if scorer.radius < 1e-5 * self._radius:  # below the resolution of float32
            return np.zeros(query_count)
        if class_index not in self._tables:
            self._tables[class_index] = self._build_tables(scorer)
        tables = kernels.put_on_cpu(self._tables[class_index])
        totals = [kernels.sum_lower_bounds(batch, *tables, scorer.one_sided) for batch in batches]
        # One unit covers the rounding of the query's ECDF.
        return (np.concatenate(totals)[:query_count] / scorer.size - 1) / kernels.CDF_UNITS

    def _build_tables(self, scorer: ClassScorer) -> tuple[np.ndarray | np.generic, ...]:
        """Returns the arguments of `kernels.sum_lower_bounds` from `offset` to `size`."""
        offset, scale = (scorer.centre - self._centre) / self._radius, self._radius / scorer.radius
        members = np.zeros((scorer.padded_size, len(offset)), np.float32)
        members[: scorer.size] = (scorer.members - scorer.centre) / scorer.radius
        position_error = _FLOAT32_EPS * (2 * scale + 8)
        margin = scorer.compute_rounding_bound(_FLOAT32_EPS) + 4 * position_error + position_error**2
        # Padding members get the widest interval, and so contribute 0.
        low = np.zeros((_THRESHOLD_COUNT, scorer.padded_size), np.int16)
        high = np.full_like(low, kernels.CDF_UNITS)
        for rows in iterate_chunks(scorer.size, scorer.size):
            squared_distances = np.sort(scorer.compute_member_distances(rows) / scorer.radius, axis=1)[:, 1:] ** 2
            if rows.start == 0:
                quantile_indices = np.linspace(0, squared_distances.size - 1, _THRESHOLD_COUNT).astype(int)
                thresholds = np.sort(squared_distances, axis=None)[quantile_indices]
                edges = np.array([thresholds - margin, thresholds + margin])
            cdfs = np.stack([row.searchsorted(edges) for row in squared_distances], axis=-1) / (scorer.size - 1)
            low[:, rows] = np.floor(cdfs[0] * kernels.CDF_UNITS)
            high[:, rows] = np.ceil(cdfs[1] * kernels.CDF_UNITS)
        return np.float32(offset), np.float32(scale), members, np.float32(thresholds), low, high, np.int32(scorer.size)
