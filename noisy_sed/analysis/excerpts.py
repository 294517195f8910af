"""Short excerpts of clips, as a spectrogram and audio that an HTML page can embed."""

import base64
import io
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from matplotlib.image import imsave

from noisy_sed.audio.decoding import decode_clip
from noisy_sed.clips import Clip, ClipRecord
from noisy_sed.errors import InputError
from noisy_sed.features.spectrogram import Frontend, log_mel

EXCERPT_S = 10
_FRONTEND = Frontend()
_DYNAMIC_RANGE_LOG10 = 8
_SEARCHED_BLOCK_COUNT = 2  # of up to a minute each


class Excerpt(NamedTuple):
    image_uri: str
    audio_uri: str
    offset_s: float | None  # within the clip, if that is longer than the excerpt


def encode_data_uri(media_type: str, content: io.BytesIO) -> str:
    """Returns `content` as a data URI of `media_type`."""
    return f"data:{media_type};base64,{base64.b64encode(content.getvalue()).decode()}"


def create_excerpt(record: ClipRecord, hash_file: Callable[[Path], str] | None) -> Excerpt:
    """Returns the excerpt around the peak of a clip's first two minutes.

    Args:
      record: The clip.
      hash_file: Detects a file that has changed since training. None if the run did not read the audio.
    """
    if not record.file:
        raise InputError(f"{record.path}: the clip is a record of a data set, and not a file.")
    clip = Clip(record.path, file := Path(record.file), start_s=record.start_s, end_s=record.end_s)
    rate_hz = _FRONTEND.sample_rate_hz
    samples = np.concatenate(list(itertools.islice(decode_clip(clip, rate_hz).blocks, _SEARCHED_BLOCK_COUNT)))
    if hash_file and not record.audio.startswith(hash_file(file)):
        raise InputError(f"{file}: the file has changed since training.")
    samples -= samples.mean()
    excess_samples = len(samples) - EXCERPT_S * rate_hz
    start = int(np.clip(abs(samples).argmax() - EXCERPT_S * rate_hz // 2, 0, max(excess_samples, 0)))
    samples = samples[start:][: EXCERPT_S * rate_hz]
    samples *= 0.7 / max(float(abs(samples).max()), 0.01)
    image, audio, power = io.BytesIO(), io.BytesIO(), np.asarray(log_mel(samples, _FRONTEND)).T
    peak = max(power.max(), 0)
    imsave(image, power, vmin=peak - _DYNAMIC_RANGE_LOG10, vmax=peak, cmap="magma", format="jpeg", origin="lower")
    soundfile.write(audio, samples, rate_hz, format="MP3", bitrate_mode="CONSTANT", compression_level=0.85)
    offset_s = start / rate_hz if excess_samples > 0 else None
    return Excerpt(encode_data_uri("image/jpeg", image), encode_data_uri("audio/mpeg", audio), offset_s)
