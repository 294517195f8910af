"""Removes isolated clicks, which would otherwise set a clip's level and dominate its spectrogram."""

import numpy as np

_MAX_CLICK_SAMPLES = 16
_MIN_CLICK_RATIO = 3.0


def find_clicks(samples: np.ndarray) -> np.ndarray:
    """Returns a mask of the mono `samples` that exceed three times the 16th largest magnitude.

    So it selects at most 15 samples. A tick or a knock rings for longer, and is not selected.
    """
    magnitudes = abs(samples)
    loud_count = np.count_nonzero(magnitudes >= magnitudes.max() / _MIN_CLICK_RATIO)
    if loud_count >= _MAX_CLICK_SAMPLES or len(samples) < 4 * _MAX_CLICK_SAMPLES:
        return np.zeros(len(samples), bool)
    limit = _MIN_CLICK_RATIO * np.partition(magnitudes, -_MAX_CLICK_SAMPLES)[-_MAX_CLICK_SAMPLES]
    return magnitudes > (limit or np.inf)


def remove_clicks(samples: np.ndarray) -> np.ndarray:
    """Interpolates over the result of `find_clicks` in place, and returns `samples`."""
    if (click_mask := find_clicks(samples)).any():
        samples[click_mask] = np.interp(np.flatnonzero(click_mask), np.flatnonzero(~click_mask), samples[~click_mask])
    return samples
