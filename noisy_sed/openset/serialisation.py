"""Saves fitted estimators as one `.npz` file: their arrays, and a JSON description of the object tree.

Loading never unpickles or imports: it creates only built-in classes and registered detectors. The file stores the
names of built-in classes and of their attributes, so renaming one requires a new `_FORMAT_VERSION`.
"""

import functools
import json
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from noisy_sed.errors import InputError
from noisy_sed.io import files
from noisy_sed.openset.classifiers import CosineBaseline, KernelSVM, LinearBackend
from noisy_sed.openset.detectors import Fusion
from noisy_sed.openset.gaussians import ClassGaussians
from noisy_sed.openset.prevalence import PrevalenceEstimate
from noisy_sed.openset.projections import Projection
from noisy_sed.openset.registry import DETECTORS, PROJECTION_STEPS
from noisy_sed.openset.system import OpenSetSystem

SYSTEM_FILE = "system.npz"
_FORMAT_VERSION = 1
_BUILTIN_CLASSES: dict[str, Any] = {
    builtin_class.__name__: builtin_class
    for builtin_class in (
        *(OpenSetSystem, Fusion, ClassGaussians, CosineBaseline, KernelSVM, LinearBackend, Projection),
        *(DETECTORS[name] for name in DETECTORS.builtin_names),
        *PROJECTION_STEPS.values(),
    )
}
_SCIKIT_LEARN_PREFIXES = ("_metadata_request", "_skl", "_parent_callback")  # of attributes that it sets on estimators


def save(fitted: object, path: str | os.PathLike[str]) -> None:
    """Writes `fitted`, a system, projection, or built-in or registered detector, to `path` atomically."""
    arrays: dict[str, Any] = {}
    description = json.dumps({"version": _FORMAT_VERSION, "root": _encode_value(fitted, arrays, "the object")})
    with files.write_atomically(files.expand_local_path(path)) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, description=description, **arrays)


def check_serialisable(fitted: object) -> None:
    """Raises the `InputError` that `save` would raise for `fitted`, without writing."""
    _encode_value(fitted, {}, "the object")


def load(path: str | os.PathLike[str]) -> Any:
    """Returns the object that `save` wrote to `path`, or the system of the `openset` run directory `path`.

    A custom detector must be registered first, under the name that it had when it was saved.
    """
    path = files.expand_local_path(path)
    path = path / SYSTEM_FILE if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"There is no saved system at {path}. Check that the run has finished.")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            description = json.loads(arrays["description"].item())
            if description["version"] <= _FORMAT_VERSION:
                return _decode_value(description["root"], arrays)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (ValueError, KeyError, TypeError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is corrupt, or is not a saved system: {error!r}") from error
    raise InputError(
        f"{path}: expected format version {_FORMAT_VERSION} or lower, got {description['version']}. Upgrade noisy_sed."
    )


def _encode_value(value: Any, arrays: dict[str, Any], location: str) -> Any:
    """Returns the JSON description of `value`, and adds its arrays to `arrays`. Errors name `location`."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        arrays[key := f"array_{len(arrays)}"] = value
        return {"array": key}
    if isinstance(value, PrevalenceEstimate):
        return {"share": list(value)}
    if isinstance(value, list | tuple):
        return [_encode_value(item, arrays, location) for item in value]
    if value is None or isinstance(value, str | int | float | np.generic):
        return value.item() if isinstance(value, np.generic) else value
    class_name = type(value).__name__
    skipped_prefixes: tuple[str, ...]
    if _BUILTIN_CLASSES.get(class_name) is type(value):
        description, skipped_prefixes = {"class": class_name}, ("_",)
    elif detector_name := next((name for name in DETECTORS if DETECTORS[name] is type(value)), None):
        description, skipped_prefixes = {"detector": detector_name}, _SCIKIT_LEARN_PREFIXES
    else:
        raise InputError(
            f"Cannot save {location} of type {class_name}: expected a number, string, list, array without objects, "
            "built-in estimator, or detector registered with register_detector. To recompute an attribute after "
            "loading, make it a functools.cached_property."
        )
    state = {
        name: _encode_value(item, arrays, f"{class_name}.{name}")
        for name, item in vars(value).items()
        if not name.startswith(skipped_prefixes)
        and not isinstance(getattr(type(value), name, None), functools.cached_property)
    }
    return {**description, "state": state}


def _decode_value(description: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(description, list):
        return [_decode_value(item, arrays) for item in description]
    if not isinstance(description, dict):
        return description
    if "array" in description:
        return arrays[description["array"]]
    if "share" in description:
        return PrevalenceEstimate(*description["share"])
    is_registered = "detector" in description
    value = object.__new__(
        DETECTORS[description["detector"]] if is_registered else _BUILTIN_CLASSES[description["class"]]
    )
    vars(value).update({name: _decode_value(item, arrays) for name, item in dict(description["state"]).items()})
    return value
