"""A seed's checkpoints: one checksummed file each, which any host can write alone and atomically.

Orbax cannot do that: in a distributed run it rejects host-local arrays, and writes NumPy arrays on the first host only.
"""

import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple, Self

from flax import serialization

from noisy_sed import migration
from noisy_sed.errors import InputError
from noisy_sed.io import files
from noisy_sed.models.classifier import InferenceState, Standardisation, Variables
from noisy_sed.runs.directory import SeedDirectory

Position = tuple[int, int]  # completed epochs, and steps within the next

_KEPT_CHECKPOINT_COUNT = 2  # the previous one is the fallback if the latest is corrupt
_CRC_BYTES = 4
_NAME_PATTERN = re.compile(r"epoch_(\d+)(?:_step_(\d+))?\.msgpack")


class Checkpoint(NamedTuple):
    """All the state of a seed, as nested dicts of NumPy arrays."""

    train_state: dict[str, Any]  # variables, optimiser_state and clip_states
    best_variables: Variables  # of the epoch with the best validation score
    standardisation: dict[str, Any]
    schedule_state: dict[str, Any]
    history: list[dict[str, Any]]
    clip_statistics: dict[str, Any]
    current_epoch: dict[str, Any]
    previous_epoch: dict[str, Any]
    method_states: dict[str, dict[str, Any]]

    def get_inference_state(self, which: str = "last") -> InferenceState:
        """Returns the standardisation with the weights of the "last" epoch, or of the "best" on validation."""
        if which not in ("last", "best"):
            raise InputError(f'Expected which to be "last" or "best", got {which!r}.')
        variables = self.best_variables if which == "best" else self.train_state["variables"]
        return InferenceState(variables, Standardisation(**self.standardisation))

    def encode(self) -> bytes:
        """Returns Flax's msgpack, followed by its CRC-32."""
        content = serialization.msgpack_serialize({"format_version": migration.FORMAT_VERSION, **self._asdict()})
        return content + zlib.crc32(content).to_bytes(_CRC_BYTES)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Reads the checkpoint at `path`. Raises an `InputError` if it is corrupt."""
        encoded = path.read_bytes()
        stored_crc, computed_crc = int.from_bytes(encoded[-_CRC_BYTES:]), zlib.crc32(memoryview(encoded)[:-_CRC_BYTES])
        if len(encoded) <= _CRC_BYTES:
            raise InputError(f"Checkpoint {path} is corrupt: it has only {len(encoded)} bytes.")
        if stored_crc != computed_crc:
            raise InputError(f"Checkpoint {path} is corrupt: expected CRC-32 {stored_crc:08x}, got {computed_crc:08x}.")
        content = migration.migrate_checkpoint(path, serialization.msgpack_restore(encoded[:-_CRC_BYTES]))
        return cls(*(content[field] for field in cls._fields))


def get_checkpoint_path(directory: SeedDirectory, position: Position) -> Path:
    """Returns the path of the checkpoint at `position` in a seed's `directory`."""
    epoch, step = position
    return directory.checkpoint_directory / (f"epoch_{epoch}_step_{step}.msgpack" if step else f"epoch_{epoch}.msgpack")


def list_positions(directory: SeedDirectory) -> list[Position]:
    """Returns the positions of the checkpoints in a seed's `directory`, latest first."""
    matches = filter(None, map(_NAME_PATTERN.fullmatch, files.list_directory(directory.checkpoint_directory)))
    return sorted(((int(match[1]), int(match[2] or 0)) for match in matches), reverse=True)


def write_checkpoint(directory: SeedDirectory, position: Position, encoded: bytes) -> None:
    """Writes the `encoded` checkpoint at `position`, and deletes all earlier ones but one."""
    files.write_bytes(get_checkpoint_path(directory, position), encoded)
    for old_position in [other for other in list_positions(directory) if other <= position][_KEPT_CHECKPOINT_COUNT:]:
        files.delete_file(get_checkpoint_path(directory, old_position))


def read_checkpoint(directory: SeedDirectory, position: Position) -> Checkpoint:
    """Returns the checkpoint at `position` in a seed's `directory`."""
    return Checkpoint.from_file(get_checkpoint_path(directory, position))


def read_final_checkpoint(directory: SeedDirectory) -> Checkpoint:
    """Returns the last checkpoint of the finished seed in `directory`."""
    try:
        return read_checkpoint(directory, (int(directory.read_outputs("epochs")[0]), 0))
    except (InputError, FileNotFoundError) as error:
        hint = f"To repair it, delete {directory.outputs_path} and run the training command again."
        raise InputError(f"{error}\n{hint}") from error
