"""Finds clips that are one recording in two files: after re-encoding, resampling or a change of gain.

Hashes of coarse spectrograms propose pairs in linear time. A pair is confirmed by the random fine structure of its
spectrograms, which two takes of one sound do not have in common.
"""

import functools
import itertools

import numpy as np

from noisy_sed.features.store import FeatureLookup

_SIGNATURE_FRAMES, _FINE_FRAMES, _MAX_FRAMES = 256, 128, 1024  # the last bounds the memory of a comparison
_SIGNATURE_SHAPE = (12, 12)  # cells in time and frequency
_SIGNATURE_RANGE_LOG10, _ENVELOPE_RANGE_LOG10, _FINE_RANGE_LOG10 = 5, 3, 7  # below the peak
_HASH_COUNT, _HASH_BITS, _NEIGHBOUR_COUNT = 16, 24, 4
_MIN_SIMILARITY, _MAX_CANDIDATES = 0.8, 3
_MAX_LAG_FRAMES, _MAX_EXTRA_FRAMES = 3, 8  # an encoder's delay and padding
_MIN_FINE_STEP_LOG10, _MIN_FINE_CELLS = 0.05, 100
_MAX_SIGN_ERROR_RATE, _MAX_ENVELOPE_DIFFERENCE_LOG10 = 0.2, 0.6
_ENVELOPE_CELL_FRAMES, _ENVELOPE_CELL_BANDS = 8, 2


def find_original_clips(lookup: FeatureLookup, scale: float) -> np.ndarray:
    """Returns the index of the first clip with the same audio as each clip, shape `[clip_count]`.

    Args:
      lookup: The clips' log-power features.
      scale: The factor from stored values to log10 power.
    """
    _, first_indices, key_indices = np.unique(lookup.audio_keys, return_index=True, return_inverse=True)
    parents = first_indices[key_indices]

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    arrays, rates_hz = lookup.features.arrays, lookup.source_rates_hz
    signatures = np.stack(
        [_compute_signature(values, scale) for values in lookup.features.iterate_clips(first_indices)]
    )
    files = np.unique([lookup.audio_keys[index].rsplit("/", 2)[0] for index in first_indices], return_inverse=True)[1]
    for first, second in first_indices[_find_candidate_pairs(signatures, files)]:
        if (roots := sorted({find_root(first), find_root(second)}))[1:]:
            # An encoder drops the highest bands, and resampling can drop half of them.
            band_count = int(arrays[first].shape[1] * (0.9 if rates_hz[first] == rates_hz[second] else 0.5))
            if _is_same_recording(arrays[first][:, :band_count], arrays[second][:, :band_count], scale):
                parents[roots[1]] = roots[0]
    lookup.features.release_pages()
    return np.array([find_root(index) for index in range(len(parents))])


@functools.lru_cache(512)
def _create_pooling_matrix(size: int, cell_count: int) -> np.ndarray:
    """Returns the weights `[cell_count, size]` that average consecutive values."""
    mask = np.arange(size) * cell_count // size == np.arange(cell_count)[:, None]
    return (mask / np.maximum(mask.sum(1, keepdims=True), 1)).astype(np.float32)


def _pool_cells(values: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Returns the means of the matrix `values` in a grid of `shape`."""
    return _create_pooling_matrix(len(values), shape[0]) @ values @ _create_pooling_matrix(values.shape[1], shape[1]).T


def _compute_envelope(log_power: np.ndarray) -> np.ndarray:
    """Returns the mean power in small cells, as log10 relative to the peak."""
    shape = max(len(log_power) // _ENVELOPE_CELL_FRAMES, 1), max(log_power.shape[1] // _ENVELOPE_CELL_BANDS, 1)
    power = _pool_cells(np.exp((log_power - log_power.max()) * np.float32(np.log(10))), shape)
    return np.log10(power / power.max() + 10.0**-_ENVELOPE_RANGE_LOG10)


def _compute_signature(values: np.ndarray, scale: float) -> np.ndarray:
    """Returns a unit vector of how the lower half of the spectrum changes over time."""
    lower_bands = values[:_SIGNATURE_FRAMES, : values.shape[1] // 2 + 1] * np.float32(scale)
    cells = _pool_cells(np.maximum(lower_bands, lower_bands.max() - _SIGNATURE_RANGE_LOG10), _SIGNATURE_SHAPE)
    cells -= cells.mean(0)
    cells -= cells.mean(1, keepdims=True)
    signature = np.append(cells, np.float32(1e-3))  # so that constant features have a direction
    return signature / np.linalg.norm(signature)


def _find_candidate_pairs(signatures: np.ndarray, files: np.ndarray) -> np.ndarray:
    """Returns indices `[pair_count, 2]` of similar `signatures`: the neighbours in the order of random hashes.

    Ranges of one of `files` are not paired, since the manifest's groups and splits govern their overlap.
    """
    rng, count, codes, similarities = np.random.default_rng(0), len(signatures), [], []
    for _ in range(_HASH_COUNT):
        bits = signatures @ rng.standard_normal((signatures.shape[1], _HASH_BITS), np.float32) > 0
        order = np.argsort(bits @ 2 ** np.arange(_HASH_BITS), kind="stable")
        ordered = signatures[order]
        for offset in range(1, _NEIGHBOUR_COUNT + 1):
            products = np.einsum("ij,ij->i", ordered[:-offset], ordered[offset:])
            mask = (products > _MIN_SIMILARITY) & (files[order[:-offset]] != files[order[offset:]])
            first, second = order[:-offset][mask], order[offset:][mask]
            codes.append(np.maximum(first, second) * count + np.minimum(first, second))
            similarities.append(products[mask])
    unique_codes, indices = np.unique(np.concatenate(codes), return_index=True)
    pairs = np.stack(np.divmod(unique_codes, count), 1)
    pairs = pairs[np.lexsort([-np.concatenate(similarities)[indices], pairs[:, 0]])]
    return pairs[np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0]) < _MAX_CANDIDATES]


def _is_same_recording(first: np.ndarray, second: np.ndarray, scale: float) -> bool:
    if abs(len(first) - len(second)) > _MAX_EXTRA_FRAMES:
        return False
    if np.array_equal(first, second):
        return True
    peak_frame = first[:_MAX_FRAMES].argmax() // first.shape[1]
    frames = slice(
        start := max(min(peak_frame - _FINE_FRAMES // 2, len(first) - _FINE_FRAMES), 0), start + _FINE_FRAMES
    )
    first_signs, second_signs = (_compute_fine_signs(x[frames] * np.float32(scale)) for x in (first, second))
    error_rates = {
        lag: _compute_error_rate(*_align(first_signs, second_signs, lag))
        for lag in range(-_MAX_LAG_FRAMES, _MAX_LAG_FRAMES + 1)
    }
    if error_rates[lag := min(error_rates, key=error_rates.__getitem__)] > _MAX_SIGN_ERROR_RATE:
        return False
    # Mixtures of one background with different events have the same fine structure, but not the same envelope.
    first, second = _align(first, second, lag)
    edges = np.linspace(0, len(first), len(first) // _MAX_FRAMES + 2, dtype=int)
    for start, end in itertools.pairwise(edges):
        cells = [_compute_envelope(values[start:end] * np.float32(scale)) for values in (first, second)]
        if abs(cells[0] - cells[1]).max() > _MAX_ENVELOPE_DIFFERENCE_LOG10:
            return False
    return True


def _compute_fine_signs(log_power: np.ndarray) -> np.ndarray:
    """Returns the sign of the second difference along time and frequency, or 0 where that is negligible."""
    steps = np.diff(np.diff(np.maximum(log_power, log_power.max() - _FINE_RANGE_LOG10), axis=0), axis=1)
    return np.sign(steps) * (abs(steps) > _MIN_FINE_STEP_LOG10)


def _compute_error_rate(first_signs: np.ndarray, second_signs: np.ndarray) -> float:
    products = (first_signs * second_signs).ravel()
    cell_count = products @ products
    return 0.5 - 0.5 * float(products.sum() / cell_count) if cell_count >= _MIN_FINE_CELLS else 1


def _align(first: np.ndarray, second: np.ndarray, lag: int) -> tuple[np.ndarray, np.ndarray]:
    first, second = first[max(lag, 0) :], second[max(-lag, 0) :]
    return first[: len(second)], second[: len(first)]
