"""Infers which clips are not independent: near duplicates, takes of one recording, and clips of one channel."""

from collections.abc import Iterator

import numpy as np

from noisy_sed.features.base import FeatureExtractor
from noisy_sed.label_quality.feature_space import FeatureNormaliser

_LEVEL_QUANTILES = (0.1, 0.5, 0.9)
_MAX_QUANTILE_FRAMES = 512
_MAX_BLOCK_CLIPS = 2048
_MAX_AXES = 512
_MIN_VARIANCE = 1e-6  # otherwise whitening would amplify rounding errors
_DUPLICATE_DISTANCE = 1e-5
_BISECTION_ITERATIONS = 4
_MIN_WHITENED_AXES, _MAX_WHITENED_AXES = 7, 32
_CLIPS_PER_TAKE_AXIS, _CLIPS_PER_CHANNEL_AXIS = 8, 40  # whitening attenuates the clusters that exceed about this size

_MIN_GROUPS_PER_CLASS = 3
_MAX_TAKE_DISTANCE_RATIO = 0.8
_MAX_CHANNEL_DISTANCE = 0.92


def compute_grouping_vector(extractor: FeatureExtractor, values: np.ndarray) -> np.ndarray:
    """Returns the input of `infer_groups` for one clip's stored `values`, which are from `extractor`.

    The quantiles of each band add the noise floor and the frequency response to the descriptors.
    """
    descriptors = extractor.compute_descriptors(values)
    if not extractor.spec.is_log_power:
        return descriptors
    frames = np.sort(values[:: -(-len(values) // _MAX_QUANTILE_FRAMES)], 0)
    quantiles = frames[[int(quantile * len(frames)) for quantile in _LEVEL_QUANTILES]]
    return np.concatenate([descriptors, extractor.spec.decode_values(quantiles).ravel()])


def infer_groups(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Clusters the clips that must not validate each other, in about linear time and memory.

    Args:
      vectors: Label-independent features, shape `[clip_count, size]`.
      labels: Class indices, shape `[clip_count]`. Some may be wrong. No group has over a third of a class, rounded up.

    Returns:
      Group indices from 0, shape `[clip_count]`. An independent clip is a group of one.
    """
    rng = np.random.default_rng(0)
    normaliser = FeatureNormaliser.fit(vectors[rng.permutation(len(vectors))[:_MAX_BLOCK_CLIPS]])
    vectors = np.concatenate([normaliser.transform(chunk) for chunk in _split_into_chunks(vectors)], dtype=np.float32)
    max_counts, groups = -(-np.bincount(labels) // _MIN_GROUPS_PER_CLASS), np.arange(len(labels))
    for rows in _partition_rows(vectors, np.arange(len(labels)), rng):
        if len(rows) > 2:
            groups[rows] = rows[_group_block(vectors[rows], labels[rows], max_counts, rng)]
    return np.unique(groups, return_inverse=True)[1]


def _partition_rows(vectors: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yields blocks of similar `rows` by bisecting 2-means, since clustering a block takes quadratic time."""
    if len(rows) <= _MAX_BLOCK_CLIPS:
        yield rows
        return
    sample = vectors[rng.choice(rows, _MAX_BLOCK_CLIPS, replace=False)]
    sample -= sample.mean(0)
    direction = sample[0]
    for _ in range(_BISECTION_ITERATIONS):
        direction = np.sign(sample @ direction) @ sample
    projections = np.concatenate([vectors[chunk] @ direction for chunk in _split_into_chunks(rows)])
    order, margin = np.argsort(projections, kind="stable"), len(rows) // 3
    # The widest gap near the median separates the fewest takes.
    cut = margin + 1 + np.diff(projections[order][margin:-margin]).argmax()
    for part in np.split(rows[order], [cut]):
        yield from _partition_rows(vectors, part, rng)


def _split_into_chunks(values: np.ndarray) -> list[np.ndarray]:
    return np.array_split(values, -(-len(values) // _MAX_BLOCK_CLIPS))


def _group_block(
    vectors: np.ndarray, labels: np.ndarray, max_counts: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Returns each row's first group member. It finds takes, and then merges those that have one channel."""
    classes, labels = np.unique(labels, return_inverse=True)
    one_hot, max_counts = np.eye(len(classes), dtype=np.int32)[labels], max_counts[classes]
    vectors = vectors - vectors.mean(0)

    distances, chance_distances = _compute_distances(vectors, _CLIPS_PER_TAKE_AXIS, rng)
    groups = _select_clusters(distances, chance_distances, one_hot, max_counts, max_ratio=_MAX_TAKE_DISTANCE_RATIO)
    if 2 * len(classes) >= min(vectors.shape):  # the class means would leave too few dimensions
        return groups

    # Without the span of the class means, the clips of one speaker or microphone are similar across classes.
    class_axes = np.linalg.qr(vectors.T @ one_hot[:, 1:].astype(np.float32))[0]
    residuals = vectors - vectors @ class_axes @ class_axes.T
    distances, chance_distances = _compute_distances(residuals, _CLIPS_PER_CHANNEL_AXIS, rng)
    distances[groups[:, None] == groups] = 0
    return _select_clusters(distances, np.minimum(chance_distances, _MAX_CHANNEL_DISTANCE), one_hot, max_counts)


def _compute_distances(
    vectors: np.ndarray, clips_per_axis: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Whitens about one leading axis of centred `vectors` per `clips_per_axis` rows, and measures cosine distances.

    Returns:
      The distance matrix, and by cluster size, the least linkage distance in random vectors of the same covariance.
    """
    is_tall = len(vectors) > vectors.shape[1]
    variances, axes = np.linalg.eigh(vectors.T @ vectors if is_tall else vectors @ vectors.T)
    variances, axes = np.maximum(variances[::-1][:_MAX_AXES], 1e-12), axes[:, ::-1][:, :_MAX_AXES]
    max_count = min(_MAX_WHITENED_AXES, len(vectors) // _CLIPS_PER_TAKE_AXIS, len(variances) // 4)
    whitened_count = min(max(len(vectors) // clips_per_axis, _MIN_WHITENED_AXES), max_count)
    regularised_scales = np.sqrt(variances + variances[whitened_count] + _MIN_VARIANCE)
    gains = np.sqrt(variances) / regularised_scales
    coordinates = vectors @ axes / regularised_scales if is_tall else axes * gains
    random_coordinates = np.linalg.qr(rng.standard_normal(coordinates.shape, np.float32))[0] * gains
    chance_tree = _link_clusters(_compute_cosine_distances(random_coordinates))
    chance_distances = np.full(len(vectors) + 1, np.inf)
    np.minimum.at(chance_distances, chance_tree[:, 3].astype(int), chance_tree[:, 2])
    return _compute_cosine_distances(coordinates), np.minimum.accumulate(chance_distances[::-1])[::-1]


def _compute_cosine_distances(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    distances = 1 - vectors @ vectors.T
    return distances * (distances > _DUPLICATE_DISTANCE)


def _link_clusters(distances: np.ndarray) -> np.ndarray:
    from scipy.cluster.hierarchy import linkage  # slow to import, and data with groups does not need it
    from scipy.spatial.distance import squareform

    return linkage(squareform(distances, checks=False), "average")


def _select_clusters(
    distances: np.ndarray,
    max_distances: np.ndarray,
    one_hot: np.ndarray,
    max_counts: np.ndarray,
    max_ratio: float = 1.0,
) -> np.ndarray:
    """Returns each row's first group member. The groups are the largest average-linkage clusters within the limits.

    Args:
      distances: Shape `[row_count, row_count]`. Rows at distance 0 count as one in a cluster's size.
      max_distances: The limit on a cluster's linkage distance, by its size.
      one_hot: The labels, shape `[row_count, class_count]`.
      max_counts: The limit on a cluster's rows of each class.
      max_ratio: The limit on a cluster's linkage distance, divided by that of its parent.
    """
    tree, row_count = _link_clusters(distances), len(distances)
    children, heights = tree[:, :2].astype(int), np.r_[np.zeros(row_count), tree[:, 2]]
    class_counts = np.pad(one_hot, [(0, row_count - 1), (0, 0)])
    sizes, first_rows, parent_heights = np.ones(len(heights), int), np.arange(len(heights)), np.zeros(len(heights))
    for node, pair in enumerate(children, row_count):
        class_counts[node], first_rows[node] = class_counts[pair].sum(0), first_rows[pair].min()
        sizes[node], parent_heights[pair] = sizes[pair].sum() if heights[node] else 1, heights[node]
    valid_mask = (heights < max_distances[sizes]) & (heights <= max_ratio * parent_heights) & (parent_heights > 0)
    valid_mask &= (class_counts <= max_counts).all(1)
    for node, pair in reversed(list(enumerate(children, row_count))):
        if valid_mask[node]:
            valid_mask[pair], first_rows[pair] = True, first_rows[node]
    return first_rows[:row_count]
