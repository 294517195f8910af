"""Finds a run's input files after the project has moved, or has been copied to another machine."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path, PurePath, PureWindowsPath

from noisy_sed.errors import InputError
from noisy_sed.io import files

type Move = tuple[PurePath, Path]  # a directory's location at training time, and now

_PROBE_COUNT = 8


def relocate_files(run_directory: Path, paths: Sequence[str], digests: Sequence[str] | None = None) -> list[str]:
    """Returns the current location of each of the absolute `paths`, which is unchanged if no other is found.

    A sample of the files is sought under each ancestor of `run_directory` and under the working directory, by
    each tail of their old paths. The other files are assumed to have moved with them.

    Args:
      run_directory: The run's current location.
      paths: As stored by the run.
      digests: If given, a file counts only if its `hash_file` starts the corresponding string.
    """
    roots = [Path.cwd()] if files.is_remote(run_directory) else [*run_directory.resolve().parents, Path.cwd()]
    moves: list[Move] = []
    for index in range(0, len(paths), len(paths) // _PROBE_COUNT + 1):
        path, digest = paths[index], digests[index] if digests else ""
        # A copy of the project uses its own files, but only their content can tell them from unrelated ones.
        if _apply_moves(path, moves) != path or (not digest and os.path.exists(path)):  # noqa: PTH110  never raises
            continue
        for move in ((directory, root) for root in roots for directory in reversed(_parse_path(path).parents)):
            if move[0] == move[1] and os.path.exists(path):  # noqa: PTH110
                break
            if (new_path := _apply_moves(path, [move])) != path and _has_content(new_path, digest):
                moves.append(move)
                break
    return [_apply_moves(path, moves) for path in paths] if moves else list(paths)


def _apply_moves(path: str, moves: Sequence[Move]) -> str:
    """Returns the first existing location of `path` after one of `moves`, or else `path`."""
    old_path = _parse_path(path)
    new_paths = (new / old_path.relative_to(old).as_posix() for old, new in moves if old_path.is_relative_to(old))
    return str(next(filter(os.path.exists, new_paths), path))


def _parse_path(path: str) -> PurePath:
    return PurePath(path) if path.startswith("/") else PureWindowsPath(path)  # the run may be from another system


def _has_content(path: str, digest: str) -> bool:
    with contextlib.suppress(InputError, OSError):
        return digest.startswith(files.hash_file(Path(path))) if digest else Path(path).is_file()
    return False
