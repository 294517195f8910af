"""What the run directories of all commands have in common: the default name, and `config.json`."""

import importlib.metadata
import json
import platform
import secrets
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from noisy_sed import migration
from noisy_sed.errors import InputError, format_item_list
from noisy_sed.io import files

_LIBRARIES = ("noisy_sed", "jax", "flax", "optax", "orbax-checkpoint", "numpy", "scikit-learn")


def generate_run_path(config_name: str) -> Path:
    """Returns a new path under `runs/`. Nothing is created, so invalid input leaves no directory behind."""
    return Path("runs", f"{config_name}_{time.strftime('%Y%m%d_%H%M%S')}_{secrets.token_hex(2)}")


def read_metadata(run_directory: Path, command: str | None = None) -> dict[str, Any]:
    """Returns the `config.json` of `run_directory`, which must have been written by `command` if that is given."""
    path = run_directory / "config.json"
    if not path.exists():
        raise InputError(f"{run_directory} is not a run directory: it has no config.json.")
    try:
        metadata = json.loads(path.read_bytes())
        _, actual_command = int(metadata["format_version"]), metadata["job"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is corrupt, or was not written by noisy_sed: {error!r}") from error
    migration.get_format_version(path, metadata)
    if command not in (None, actual_command):
        raise InputError(f"Expected a run of the {command} command, but {run_directory} is of {actual_command}.")
    return metadata


def read_existing_metadata(run_directory: Path, command: str) -> dict[str, Any] | None:
    """Like `read_metadata`, but returns None for a new or empty directory. Any other content is an error."""
    if run_directory.exists() and not run_directory.is_dir():
        raise InputError(f"The workdir {run_directory} is a file, not a directory.")
    names = files.list_directory(run_directory)
    if "config.json" in names:
        return read_metadata(run_directory, command)
    if names:
        raise InputError(f"The workdir {run_directory} has files but is not a run. Use a new or empty directory.")
    return None


def write_metadata(run_directory: Path, command: str, config: dict[str, Any], **details: Any) -> None:
    """Writes `config.json` with the `command`, its `config`, the `details`, library versions and the device."""
    import jax

    device = jax.local_devices()[0]
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    metadata = {
        "format_version": migration.FORMAT_VERSION,
        "job": command,
        "config": config,
        **details,
        "versions": {"python": platform.python_version(), **versions},
        "device": {"platform": device.platform, "kind": device.device_kind, "count": jax.device_count()},
    }
    files.write_json(run_directory / "config.json", metadata)


def check_values_unchanged(
    subject: object, stored: Mapping[str, Any], current: Mapping[str, Any], other_changes: Iterable[str] = ()
) -> None:
    """Raises an `InputError` about `subject` if a `current` value is not the `stored` one, or on `other_changes`."""
    stored, current = json.loads(json.dumps([stored, current]))
    changes = [
        f"{key} was {stored.get(key)!r}, and is now {value!r}"
        for key, value in current.items()
        if stored.get(key) != value
    ]
    if details := format_item_list([*changes, *other_changes]):
        raise InputError(f"{subject} was run with other settings or data. Use a new workdir.{details}")
