"""The log-mel front end and its feature extractor."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from noisy_sed.audio.decoding import DecodedAudio, decode_clip
from noisy_sed.clips import Clip
from noisy_sed.features import descriptors
from noisy_sed.features.base import ClipFeatures, FeatureExtractor, FeatureSpec

# Frames per call. Every length is composed of these, so there are only two compilations.
_BLOCK_FRAMES = (128, 32)
_BANDS_PER_PRODUCT = 16
_WINDOW_FUNCTIONS = {"hamming": np.hamming, "hann": np.hanning}
_LINEAR_HZ_PER_MEL = 200 / 3  # Slaney's scale is linear up to 1 kHz, and logarithmic above
_KNEE_MEL = 15.0
_LOG_PER_MEL = np.log(6.4) / 27
# int16 in steps of 0.005 dB spans log10 power from -16 to 16, which covers the floor and the loudest window,
# at half the size of float32 and sixteen times the precision of float16.
_STEPS_PER_LOG10 = 2048
_PEAK_OFFSET = 0.005
_MAX_UNNORMALISED_PEAK = 100.0  # a float file can have any scale, but the features must fit in int16
_SILENCE_LOG10 = -4  # well below the quantisation noise of 16-bit audio after peak normalisation


@dataclasses.dataclass(frozen=True)
class Frontend:
    """The settings of `log_mel`, as in the `frontend` config keys. The defaults are those of Fonseca et al. (2019)."""

    sample_rate_hz: int = 44100
    window_samples: int = 1764
    hop_samples: int = 882
    fft_samples: int = 2048
    bands: int = 96
    low_hz: float = 0.0
    high_hz: float | None = None
    power_floor: float = 2.22e-16
    window: str = "hamming"

    def count_frames(self, sample_count: int) -> int:
        """Returns the number of frames that `log_mel` gives for `sample_count` samples."""
        return 1 + (sample_count - self.fft_samples % 2) // self.hop_samples


def compute_mel_matrix(frontend: Frontend) -> np.ndarray:
    """Returns triangular filters of peak 1 on Slaney's mel scale, shape `[bin_count, frontend.bands]`."""
    limits_hz = np.array([frontend.low_hz, frontend.high_hz or frontend.sample_rate_hz / 2])
    linear_mels = limits_hz / _LINEAR_HZ_PER_MEL
    limits_mel = np.minimum(linear_mels, _KNEE_MEL) + np.log(np.maximum(linear_mels / _KNEE_MEL, 1)) / _LOG_PER_MEL
    edges_mel = np.linspace(limits_mel[0], limits_mel[1], frontend.bands + 2)
    growth = np.exp(_LOG_PER_MEL * np.maximum(edges_mel - _KNEE_MEL, 0))
    edges_hz = _LINEAR_HZ_PER_MEL * np.minimum(edges_mel, _KNEE_MEL) * growth
    bins_hz = np.fft.rfftfreq(frontend.fft_samples, 1 / frontend.sample_rate_hz)
    filters = [np.interp(bins_hz, edges_hz[band : band + 3], [0, 1, 0]) for band in range(frontend.bands)]
    return np.stack(filters, 1).astype(np.float32)


@functools.partial(jax.jit, static_argnums=1)
def _transform_padded(samples: jax.Array, frontend: Frontend) -> jax.Array:
    fft_size, padding = frontend.fft_samples, frontend.fft_samples - frontend.window_samples
    window = np.pad(
        _WINDOW_FUNCTIONS[frontend.window](frontend.window_samples + 1)[:-1], (padding // 2, padding - padding // 2)
    )
    starts = jnp.arange(0, len(samples) - fft_size + 1, frontend.hop_samples)
    frames = jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(samples, start, fft_size))(starts)
    spectrum = jnp.fft.rfft(frames * window.astype(np.float32))
    mel_matrix = compute_mel_matrix(frontend)
    mel_powers = []
    for first_band in range(0, frontend.bands, _BANDS_PER_PRODUCT):
        # The matrix is sparse, so each group of bands multiplies only the bins that it covers.
        filters = mel_matrix[:, first_band : first_band + _BANDS_PER_PRODUCT]
        used_bins = np.flatnonzero(filters.any(1))
        bins = slice(used_bins[0], used_bins[-1] + 1) if len(used_bins) else slice(1)
        power = spectrum[:, bins].real ** 2 + spectrum[:, bins].imag ** 2
        mel_powers.append(jnp.dot(power, filters[bins], precision=jax.lax.Precision.HIGHEST))
    return jnp.log10(jnp.concatenate(mel_powers, 1) + frontend.power_floor)


def log_mel(waveform: ArrayLike, frontend: Frontend = Frontend()) -> np.ndarray | jax.Array:
    """Computes a log-mel spectrogram with centred frames and reflection padding. The level is not normalised.

    Args:
      waveform: Mono samples at `frontend.sample_rate_hz`, shape `[sample_count]`.
      frontend: The settings.

    Returns:
      log10 mel power, shape `[frame_count, frontend.bands]`. Outside `jit`, `vmap` and `grad` it is a NumPy array,
      and waveforms of all lengths use the same compilations.
    """
    is_traced = isinstance(waveform, jax.core.Tracer)
    samples = (jnp if is_traced else np).asarray(waveform, np.float32)
    if samples.ndim != 1 or not len(samples):
        raise ValueError(f"log_mel expects a waveform of shape [sample_count], got shape {samples.shape}.")
    hop, fft_size = frontend.hop_samples, frontend.fft_samples
    if is_traced:
        return _transform_padded(jnp.pad(samples, fft_size // 2, mode="reflect"), frontend)
    frame_count = frontend.count_frames(len(samples))
    padded = np.pad(samples, (fft_size // 2, fft_size // 2 + _BLOCK_FRAMES[-1] * hop), mode="reflect")
    blocks, first_frame = [], 0
    for block_frames in _BLOCK_FRAMES:
        while first_frame + block_frames < frame_count + _BLOCK_FRAMES[-1]:
            block_samples = padded[first_frame * hop :][: (block_frames - 1) * hop + fft_size]
            blocks.append(_transform_padded(block_samples, frontend))
            first_frame += block_frames
    return np.concatenate(blocks)[:frame_count]


def stream_log_mel(blocks: Iterable[np.ndarray], frontend: Frontend) -> Iterator[np.ndarray | jax.Array]:
    """Yields consecutive parts of the `log_mel` of the concatenated sample `blocks`, in bounded memory."""
    margin_frames = frontend.fft_samples // frontend.hop_samples + 1  # frames that may span a block boundary
    buffered, emitted_count = np.zeros(0, np.float32), 0
    for block, next_block in itertools.pairwise(itertools.chain(blocks, [None])):
        buffered = np.concatenate([buffered, block]) if len(buffered) else block  # type: ignore[assignment, list-item]
        frames = log_mel(buffered, frontend)
        final_count = len(frames) if next_block is None else max(len(frames) - margin_frames, emitted_count)
        yield frames[emitted_count:final_count]
        dropped_count = max(final_count - margin_frames, 0)
        buffered, emitted_count = buffered[dropped_count * frontend.hop_samples :], final_count - dropped_count


class LogMelExtractor(FeatureExtractor):
    """Log-mel features of the centred waveform, by default peak-normalised, stored as int16."""

    cache_key = "log_mel 3"  # increment when the same audio and settings give other features

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        self.frontend = frontend = Frontend(**config.frontend)
        frame_s = frontend.hop_samples / frontend.sample_rate_hz
        self.spec = FeatureSpec(
            frontend.bands,
            frame_s,
            np.int16,
            1 / _STEPS_PER_LOG10,
            is_log_power=True,
            loudness_exponent=config.features.loudness_exponent,
        )
        options = {key: config.features[key] for key in ("normalise_level", "remove_clicks")}
        self.cache_key += " " + json.dumps(config.frontend.to_dict() | options, sort_keys=True)

    def extract_features(self, clip: Clip) -> ClipFeatures:
        """Decodes and transforms `clip` block by block."""
        blocks, source_rate_hz = self.decode_audio(clip)
        return ClipFeatures(self.transform_blocks(clip, blocks), source_rate_hz)

    def decode_audio(self, clip: Clip) -> DecodedAudio:
        """Returns the audio of `clip` at this extractor's sample rate."""
        return decode_clip(clip, self.sample_rate_hz, self.config.features.remove_clicks)

    def transform_blocks(self, clip: Clip, first_pass: Iterator[np.ndarray]) -> np.ndarray:
        """Returns the stored values of the decoded blocks `first_pass` of `clip`, repeated to fill a patch."""
        sample_count, blocks = self._normalise_blocks(clip, first_pass)
        if sample_count < (min_samples := self.patch_frames * self.frontend.hop_samples):
            sample_count, blocks = min_samples, iter([np.resize(np.concatenate(list(blocks)), min_samples)])
        values, frame_count = np.empty((self.frontend.count_frames(sample_count), self.spec.size), np.int16), 0
        for frames in stream_log_mel(blocks, self.frontend):
            values[frame_count : frame_count + len(frames)] = np.rint(frames * _STEPS_PER_LOG10)
            frame_count += len(frames)
        return values[:frame_count]

    def compute_descriptors(self, values: np.ndarray) -> np.ndarray:
        return descriptors.compute_descriptors(values, self.spec.scale, self.spec.loudness_exponent)

    def is_silent(self, values: np.ndarray) -> bool:
        return bool(values.max() < _SILENCE_LOG10 * _STEPS_PER_LOG10)

    def _normalise_blocks(self, clip: Clip, first_pass: Iterator[np.ndarray]) -> tuple[int, Iterator[np.ndarray]]:
        """Returns the sample count and the normalised blocks. A clip of several blocks is decoded a second time."""
        statistics = []
        for samples in first_pass:
            statistics.append((len(samples), samples.mean(), samples.min(), samples.max()))
        sample_counts, means, minima, maxima = np.array(statistics).T
        mean = np.float32(np.average(means, weights=sample_counts))
        peak = max(np.float32(maxima.max()) - mean, mean - np.float32(minima.min())) + _PEAK_OFFSET
        if not self.config.features.normalise_level:
            peak = max(peak / _MAX_UNNORMALISED_PEAK, np.float32(1))

        def normalise_block(block: np.ndarray) -> np.ndarray:
            block -= mean
            block /= peak
            return block

        blocks = iter([samples]) if len(statistics) == 1 else self.decode_audio(clip).blocks
        return int(sample_counts.sum()), map(normalise_block, blocks)
