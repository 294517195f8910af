"""Learning from audio whose labels cannot be trusted. Everything is imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from noisy_sed.analysis.loading import load
    from noisy_sed.training.job import train

__all__ = ["load", "train"]

_FUNCTIONS = {"train": ("training.job", "train"), "load": ("analysis.loading", "load")}
_MODULES = ("config", "data", "errors", "methods", "models", "openset")


def __getattr__(name: str) -> Any:
    if name in _FUNCTIONS:
        module, attribute = _FUNCTIONS[name]
        return getattr(importlib.import_module(f"noisy_sed.{module}"), attribute)
    if name in _MODULES:
        return importlib.import_module(f"noisy_sed.{name}")
    raise AttributeError(f"module 'noisy_sed' has no attribute {name!r}")
