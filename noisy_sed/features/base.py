"""The interface and the registry of feature extractors."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from noisy_sed.audio.decoding import decode_clip
from noisy_sed.clips import Clip
from noisy_sed.concurrency import map_concurrently
from noisy_sed.errors import InputError
from noisy_sed.registry import Registry

DEFAULT_LOUDNESS_EXPONENT = 0.25


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """Describes a clip's features, an array of shape `[frame_count, size]`.

    Attributes:
      size: Values per frame.
      frame_s: Seconds from one frame to the next, or None for one vector per clip.
      dtype: The stored type.
      scale: The factor from stored values to model inputs.
      is_log_power: Whether the values are log10 power by frequency band. Enables loudness weighting and augmentation.
      loudness_exponent: As in `compute_loudness_weights`.
    """

    size: int
    frame_s: float | None = None
    dtype: Any = np.float32
    scale: float = 1.0
    is_log_power: bool = False
    loudness_exponent: float = DEFAULT_LOUDNESS_EXPONENT

    @property
    def is_sequence(self) -> bool:
        return self.frame_s is not None

    def decode_values(self, stored_values: Any) -> Any:
        """Returns the NumPy or JAX array `stored_values` as float32 model inputs."""
        return stored_values.astype(np.float32) * np.float32(self.scale)


class ClipFeatures(NamedTuple):
    values: np.ndarray  # [frame_count, size], as stored
    source_rate_hz: int  # of the recording; 0 if no audio was read
    waveform_descriptors: Mapping[str, np.ndarray] | None = None  # float32 vectors by name


class FeatureExtractor:
    """Converts clips to features. A subclass sets `spec` and `cache_key`, and implements `transform_waveform`.

    Attributes:
      spec: The shape and meaning of the features.
      cache_key: Names the version, settings and weights. It must change whenever the same audio gives other features.
      sample_rate_hz: Audio is resampled to this rate; by default `frontend.sample_rate_hz`.
      reads_audio: False if the features come with the clips.
    """

    spec: FeatureSpec
    cache_key: str
    sample_rate_hz: int = 0
    reads_audio: ClassVar[bool] = True

    def __init__(self, config: ConfigDict) -> None:
        self.config = config
        self.sample_rate_hz = self.sample_rate_hz or config.frontend.sample_rate_hz

    @property
    def patch_frames(self) -> int:
        """The length of a model input, and the minimum length of a clip's features."""
        return self.config.patches.frames if self.spec.is_sequence else 1

    def transform_waveform(self, waveform: np.ndarray) -> Any:
        """Returns the features of a mono float32 `waveform`: `[frame_count, size]`, or `[size]` for one vector."""
        raise NotImplementedError

    def extract_features(self, clip: Clip) -> ClipFeatures:
        """Decodes and transforms `clip`. Features shorter than a patch are repeated."""
        blocks, source_rate_hz = decode_clip(clip, self.sample_rate_hz)
        values = np.asarray(self.transform_waveform(np.concatenate(list(blocks))), self.spec.dtype)
        name, size = type(self).__name__, self.spec.size
        if values.ndim != 1 + self.spec.is_sequence or values.shape[-1] != size or not values.size:
            expected_shape = f"[frame_count, {size}]" if self.spec.is_sequence else f"[{size}]"
            raise InputError(f"{clip.path}: expected {name} to return {expected_shape}, got {list(values.shape)}.")
        if not np.isfinite(values).all():
            raise InputError(f"{clip.path}: {name} returned NaN or infinite features.")
        return ClipFeatures(np.resize(values, (max(values.size // size, self.patch_frames), size)), source_rate_hz)

    def extract_all(
        self, clips: Iterable[Clip], errors: dict[Clip, str], **options: Any
    ) -> Iterator[tuple[Clip, ClipFeatures]]:
        """Yields each readable clip with its features, in order. An encoder overrides this to process batches.

        Args:
          clips: The clips.
          errors: Receives the error message of each unreadable clip.
          **options: Passed to `map_concurrently`.
        """
        return map_concurrently(self.extract_features, clips, errors, **options)

    def compute_descriptors(self, values: np.ndarray) -> np.ndarray:
        """Returns a label-independent float32 vector that summarises one clip's stored `values`."""
        inputs = self.spec.decode_values(values)
        return np.concatenate([inputs.mean(0), inputs.std(0)]) if self.spec.is_sequence else inputs[0]

    def is_silent(self, values: np.ndarray) -> bool:
        """Returns whether one clip's stored `values` are of digital silence, which is always unknown."""
        return False


def compute_loudness_weights(peak_log10_power: Any, exponent: float) -> Any:
    """Returns the peak power to the `exponent`: the weight of a patch or frame, near 0 for silence."""
    return 10 ** (peak_log10_power * exponent)


FEATURE_EXTRACTORS = Registry[type[FeatureExtractor]](
    "feature extractor",
    {
        "log_mel": "noisy_sed.features.spectrogram:LogMelExtractor",
        "multi_resolution": "noisy_sed.features.multi_resolution:MultiResolutionExtractor",
    },
)


def register_feature_extractor(name: str, extractor_class: type[FeatureExtractor]) -> None:
    """Makes the `FeatureExtractor` subclass `extractor_class` available as `config.features.name=NAME`."""
    if not (isinstance(extractor_class, type) and issubclass(extractor_class, FeatureExtractor)):
        raise InputError(f"Expected a subclass of FeatureExtractor for {name!r}, got {extractor_class!r}.")
    FEATURE_EXTRACTORS.register(name, extractor_class)
