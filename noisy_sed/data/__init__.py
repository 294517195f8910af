"""Data sets: sources, splits, injected label noise, and the sampling of patches."""

from noisy_sed.clips import Clip, InMemoryAudio, Source
from noisy_sed.data.sources import register_source
from noisy_sed.features.spectrogram import Frontend, log_mel

__all__ = ["Clip", "Frontend", "InMemoryAudio", "Source", "log_mel", "register_source"]
