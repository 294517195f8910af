"""Finds exact and near duplicates, such as augmented vectors, which would confirm each other in cross-validation.

Near duplicates are a vector's nearest neighbours, up to a gap in the sorted distances. Gaps also occur by chance and
between speakers, so the vectors of the other set, which are independent of this one, give their null distribution.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph

from noisy_sed.linalg import arrays

_MAX_GAP_RATIO = 0.85  # of the distances before and after a gap
_MAX_FALSE_DISCOVERY_RATE = 0.2  # unless some threshold has a lower rate, nothing is merged
_FIRST_ROW_DISCOUNT = 0.6  # an original usually precedes its duplicates
_FALSE_DISCOVERY_COST = 2  # relative to the gain of a discovery
_MAX_BLOCK_SIZE, _MAX_REFERENCES = 8192, 1024
_MAX_PASSES, _SCREENING_SIZE = 4, 1024
_RELATIVE_PRECISION = 1e-5  # of a squared distance in float32
_MAX_Z_SCORE = 1e6
_MAX_GROUP_FRACTION = 0.5  # of a class
# An out-of-set class is also a cluster without training vectors. So unlabelled duplicates must be few, and nearer to
# each other than training vectors are to their nearest neighbours.
_MAX_UNLABELLED_GROUP_FRACTION, _MAX_UNLABELLED_DISTANCE_RATIO = 0.02, 0.7


class DistinctRows(NamedTuple):
    """The sorted `rows` that represent the groups of duplicates, and for every row its `inverse` index into them."""

    rows: np.ndarray
    inverse: np.ndarray


def find_distinct_rows(
    vectors: np.ndarray, class_indices: np.ndarray, unlabelled: np.ndarray
) -> tuple[DistinctRows, DistinctRows]:
    """Deduplicates each class of `vectors`, and `unlabelled`.

    Args:
      vectors: Shape `[vector_count, dimensions]`.
      class_indices: Shape `[vector_count]`, with every index from 0 to the maximum.
      unlabelled: Shape `[unlabelled_count, dimensions]`, with at least 1 row.

    Returns:
      The result for `vectors`, and for `unlabelled`.
    """
    exact_train = DistinctRows(*arrays.find_unique_rows(vectors, class_indices))
    exact_dev = DistinctRows(*arrays.find_unique_rows(unlabelled))
    centre, scales = vectors.mean(axis=0), vectors.std(axis=0)
    scales[scales <= 1e-12 * np.abs(centre)] = np.inf

    def standardise_chunk(chunk: np.ndarray) -> np.ndarray:
        return np.clip((chunk - centre) / scales, -_MAX_Z_SCORE, _MAX_Z_SCORE).astype(np.float32)

    vectors, unlabelled = (arrays.map_chunks(standardise_chunk, each, len(centre)) for each in (vectors, unlabelled))
    train = _deduplicate_classes(vectors, class_indices, exact_train, unlabelled[exact_dev.rows])
    dev = _deduplicate_unlabelled(unlabelled, exact_dev, vectors[train.rows])
    if len(dev.rows) < len(exact_dev.rows):  # the duplicates distorted the null distribution
        train = _deduplicate_classes(vectors, class_indices, exact_train, unlabelled[dev.rows])
    return train, dev


def _deduplicate_classes(
    vectors: np.ndarray, class_indices: np.ndarray, distinct: DistinctRows, references: np.ndarray
) -> DistinctRows:
    rng, class_count = np.random.default_rng(0), class_indices.max() + 1
    references = references[rng.permutation(len(references))[:_MAX_BLOCK_SIZE]]
    sample = rng.permutation(distinct.rows)[: _MAX_BLOCK_SIZE // 2]
    nearest = class_indices[sample[arrays.find_nearest_neighbours(references, vectors[sample], 1)[:, 0]]]
    class_references = [references[nearest == index][:_MAX_REFERENCES] for index in range(class_count)]
    # Another pass finds duplicates of several strengths, and those that were in different blocks.
    for _ in range(_MAX_PASSES):
        row_count, classes = len(distinct.rows), class_indices[distinct.rows]
        blocks = [
            (rows, class_references[index])
            for index in range(class_count)
            for rows in _split_rows(vectors, distinct.rows[classes == index], rng)
        ]
        distinct = _merge_duplicates(vectors, distinct, blocks, _MAX_GROUP_FRACTION, np.inf)
        if len(distinct.rows) == row_count:
            break
    return distinct


def _deduplicate_unlabelled(vectors: np.ndarray, distinct: DistinctRows, train: np.ndarray) -> DistinctRows:
    if len(train) < 2:
        return distinct
    rng = np.random.default_rng(0)
    references = train[rng.permutation(len(train))[:_MAX_REFERENCES]]
    neighbours = train[arrays.find_nearest_neighbours(references, train, 1, skip_first=True)[:, 0]]
    max_distance = _MAX_UNLABELLED_DISTANCE_RATIO**2 * np.median(np.square(references - neighbours).sum(axis=1))
    blocks = [(rows, references) for rows in _split_rows(vectors, distinct.rows, rng)]
    return _merge_duplicates(vectors, distinct, blocks, _MAX_UNLABELLED_GROUP_FRACTION, max_distance)


def _split_rows(vectors: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yields blocks of similar `rows` by bisection, since comparing the rows of a block takes quadratic time."""
    if len(rows) <= _MAX_BLOCK_SIZE:
        yield rows
        return
    first, second = vectors[rng.choice(rows, 2, replace=False)]
    for half in np.array_split(rows[np.argsort(vectors[rows] @ (first - second))], 2):
        yield from _split_rows(vectors, half, rng)


def _merge_duplicates(
    vectors: np.ndarray,
    distinct: DistinctRows,
    blocks: list[tuple[np.ndarray, np.ndarray]],
    max_group_fraction: float,
    max_distance: float,
) -> DistinctRows:
    """Merges the near duplicates within each of `blocks`, which has rows of `distinct` and independent vectors."""
    blocks = [(rows, references) for rows, references in blocks if len(rows) > 3]
    # Most sets have no duplicates, which a sample shows in a fraction of the time.
    for stride in sorted({max(1, len(distinct.rows) // _SCREENING_SIZE), 1}, reverse=True):
        ratios, null_ratios, pairs = np.ones(len(vectors)), [np.ones(0)], [np.zeros((2, 0), int)]
        for rows, references in blocks:
            max_size = max(2, int(max_group_fraction * len(rows)))
            block_ratios, block_pairs = _find_gaps(vectors[rows], references, max_size, max_distance, stride)
            ratios[rows] = block_ratios[: len(rows)]
            null_ratios.append(block_ratios[::stride][-(-len(rows) // stride) :])
            pairs.append(rows[block_pairs])
        threshold = _select_threshold(ratios, np.concatenate(null_ratios), len(distinct.rows) / stride)
        if threshold is None:
            return distinct
    edges = np.hstack(pairs)
    edges = np.searchsorted(distinct.rows, edges[:, ratios[edges[0]] <= threshold])
    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(len(distinct.rows),) * 2)
    groups = csgraph.connected_components(graph, directed=False)[1]
    originals = distinct.rows[_find_originals(vectors[distinct.rows], groups)]
    return DistinctRows(*np.unique(originals[groups][distinct.inverse], return_inverse=True))


def _select_threshold(ratios: np.ndarray, null_ratios: np.ndarray, query_count: float) -> float | None:
    """Returns the ratio that maximises the discoveries minus the cost of the expected false ones, if any are real."""
    thresholds = np.sort(ratios[ratios < _MAX_GAP_RATIO])
    counts = np.arange(1, len(thresholds) + 1)
    null_counts = np.searchsorted(np.sort(null_ratios), thresholds, "right")
    chance_counts = (null_counts + 1) / (len(null_ratios) + 1) * query_count
    if not (chance_counts < _MAX_FALSE_DISCOVERY_RATE * counts).any():
        return None
    return float(thresholds[np.argmax(counts - _FALSE_DISCOVERY_COST * chance_counts)])


def _find_gaps(
    members: np.ndarray, references: np.ndarray, max_size: int, max_distance: float, stride: int
) -> tuple[np.ndarray, np.ndarray]:
    """Finds the widest gap in the sorted distances from each of `members` and `references` to the members.

    Before the gap are fewer than `max_size` members, all nearer than any reference and the squared `max_distance`.
    Only every `stride`-th vector is searched, and the others get the ratio 1.

    Returns:
      The ratio of the distances before and after each gap; and, shape `[2, pair_count]`, the indices of each member
      that has a gap and of the members before it.
    """
    member_count, points = len(members), np.vstack([members, references]) - members.mean(axis=0)
    precision = _RELATIVE_PRECISION * arrays.compute_total_variance(members)
    ratios, pairs = np.ones(len(points)), []
    queries = np.arange(0, len(points), stride)
    for rows in map(queries.__getitem__, arrays.iterate_chunks(len(queries), len(points))):
        distances = arrays.compute_squared_distances(points[rows], points) + precision
        distances[np.arange(len(rows)), rows] = np.inf
        radii = distances[:, member_count:].min(axis=1, keepdims=True, initial=max_distance)
        distances = distances[:, :member_count]
        active = np.flatnonzero(distances.min(axis=1) < radii[:, 0])
        distances, indices = distances[active], rows[active]
        nearest = np.sort(distances, axis=1)[:, :max_size]
        gaps = np.where(nearest[:, :-1] < radii[active], nearest[:, :-1] / nearest[:, 1:], 1)
        ratios[indices] = np.sqrt(gaps.min(axis=1))
        pair_mask = distances <= np.take_along_axis(nearest, gaps.argmin(axis=1)[:, None], 1)
        first, second = np.nonzero(pair_mask & ((ratios[indices] < _MAX_GAP_RATIO) & (indices < member_count))[:, None])
        pairs.append(np.stack([indices[first], second]))
    return ratios, np.hstack(pairs)


def _find_originals(vectors: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns for each of `groups` the row of the centred `vectors` that most probably has no added noise."""
    sizes, rows = np.bincount(groups), np.arange(len(groups))
    membership = coo_array((1 / sizes[groups], (groups, rows)))
    costs = np.square(vectors - (membership @ vectors)[groups]).sum(axis=1)
    costs[np.unique(groups, return_index=True)[1]] *= _FIRST_ROW_DISCOUNT
    # Both rows of a pair are equally far from its mean. Noise adds to the norm, so take the shorter row, unless the
    # norms are consistent with each pair starting with its original.
    pairs = np.argsort(groups, kind="stable")[np.repeat(sizes == 2, sizes)].reshape(-1, 2)
    first, second = vectors[pairs.T].astype(np.float64)
    products = np.sum(first * (first - second), axis=1)
    is_shuffled = products.sum() > 3 * np.linalg.norm(products - products.sum() / max(len(pairs), 1))
    costs[pairs] = np.square(vectors[pairs]).sum(axis=2) if is_shuffled else 0
    return np.lexsort((costs, groups))[np.cumsum(sizes) - sizes]
