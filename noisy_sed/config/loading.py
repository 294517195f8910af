"""Config files and their command-line overrides."""

import contextlib
import importlib.resources
import runpy
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from noisy_sed.errors import InputError, format_item_list
from noisy_sed.io import files
from noisy_sed.settings import Schema


class ConfigFile:
    """Runs the Python file at `path` once, which also registers the components that it defines.

    `configs/NAME.py` refers to the packaged config if no such file exists.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = _resolve_config_path(files.expand_local_path(path))
        with self._report_errors("running the file"):
            self._namespace = runpy.run_path(str(self.path))

    def load_config(
        self, create_schema: Callable[[], Schema], overrides: Mapping[str, str] | None = None
    ) -> ConfigDict:
        """Returns the validated result of `get_config()`.

        Args:
          create_schema: Called after `get_config()`, which may also register components.
          overrides: Command-line text by dotted key.
        """
        if "get_config" not in self._namespace:
            raise InputError(f"{self.path} must define get_config().")
        with self._report_errors("get_config()"):
            config = self._namespace["get_config"]()
        if not isinstance(config, ConfigDict):
            raise InputError(f"{self.path}: expected get_config() to return a ConfigDict, got {type(config).__name__}.")
        schema = create_schema()
        schema.add_missing_keys(config)
        for key, text in (overrides or {}).items():
            schema.apply_override(config, key, text)
        schema.validate_config(config)
        return config

    def load_sweep(self) -> list[Mapping[str, Any]] | None:
        """Returns the rows that `sweep()` yields, or None if the file does not define it."""
        with self._report_errors("sweep()"):
            return list(self._namespace["sweep"]()) if "sweep" in self._namespace else None

    @contextlib.contextmanager
    def _report_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise InputError(f"{self.path}: {action} failed with {type(error).__name__}: {error}") from error


def _resolve_config_path(path: Path) -> Path:
    if path.is_file():
        return path
    packaged_directory = Path(str(importlib.resources.files("noisy_sed.configs")))
    if path.parent == Path("configs") and (packaged_directory / path.name).is_file():
        return packaged_directory / path.name
    names = sorted(f"configs/{file.name}" for file in packaged_directory.glob("[a-z]*.py"))
    raise InputError(f"There is no config file {path}. The packaged configs are:{format_item_list(names)}")
