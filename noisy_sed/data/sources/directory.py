"""Lists the clips of a directory that has one subdirectory per class."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from noisy_sed.audio.decoding import SUFFIXES
from noisy_sed.clips import Clip
from noisy_sed.data.sources.split_names import SPLITS_BY_NAME, map_split_names
from noisy_sed.errors import InputError, format_item_list
from noisy_sed.labels import normalise_label

logger = logging.getLogger(__name__)

# Recycle bins, snapshots and thumbnails of Windows, macOS, Linux and network storage, in lower case.
_SYSTEM_DIRECTORIES = frozenset({
    "$recycle.bin", "recycler", "system volume information", "__macosx", "network trash folder", "temporary items",
    "lost+found", "#recycle", "#snapshot", "@eadir", "@recycle", "@recently-snapshot", "__pycache__",
})  # fmt: skip


def read_directory(directory: str) -> list[Clip]:
    """Returns the clips in `directory/CLASS/...`, or in `directory/{train,validation,test}/CLASS/...`."""
    subdirectories = [entry for entry in _list_subdirectories(directory) if any(find_audio_files(entry.path))]
    if not _is_split_layout(subdirectories):
        return _read_classes(directory, "train")
    splits = map_split_names(entry.name for entry in subdirectories)
    if unknown_names := [entry.name for entry in subdirectories if entry.name not in splits]:
        raise InputError(
            f"{directory} is divided into splits, but these subdirectories are not named train, validation or test:"
            f"{format_item_list(unknown_names)}"
        )
    _check_no_top_level_audio(directory)
    return [clip for entry in subdirectories for clip in _read_classes(entry.path, splits[entry.name])]


def find_audio_files(
    directory: str,
    skipped_paths: list[str] | None = None,
    include_unreadable: bool = False,
    max_depth: float = math.inf,
) -> Iterator[str]:
    """Searches for audio files recursively. It follows symbolic links, and visits each directory once.

    Args:
      directory: The root of the search, and the verbatim prefix of every result.
      skipped_paths: If given, receives the paths of the files that have no audio suffix.
      include_unreadable: Whether to yield a directory that cannot be listed, so that decoding reports it.
      max_depth: The number of directory levels to list.

    Yields:
      The paths, depth first and sorted by name.
    """
    visited = {parent.resolve() for parent in Path(os.path.normpath(Path(directory).absolute())).parents}
    stack = [(directory, True, 0)]
    while stack:
        path, is_directory, depth = stack.pop()
        if not is_directory or (include_unreadable and not os.access(path, os.R_OK | os.X_OK)):
            yield path
        elif depth < max_depth and ((real_path := Path(path).resolve()) not in visited or path == directory):
            visited.add(real_path)
            for entry in reversed(_list_visible_entries(path)):
                if (is_directory := _is_directory(entry)) or _has_audio_suffix(entry):
                    stack.append((entry.path, is_directory, depth + 1))
                elif skipped_paths is not None:
                    skipped_paths.append(entry.path)


def warn_skipped_files(paths: list[str]) -> None:
    """Logs a count and an example for each suffix in `paths`, which may be audio in an unsupported format."""
    counts = Counter(Path(path).suffix.lower() for path in paths)
    examples = {Path(path).suffix.lower(): path for path in paths}
    if lines := [f"{count:,} like {examples[suffix]}" for suffix, count in counts.most_common()]:
        logger.warning(f"these files have no supported audio extension, and are skipped:{format_item_list(lines)}")


def _is_split_layout(subdirectories: list[os.DirEntry[str]]) -> bool:
    """Returns whether `subdirectories` are splits. One split name is not conclusive: "train" can be a class too."""
    split_entries = [entry for entry in subdirectories if entry.name.lower() in SPLITS_BY_NAME]
    if len(split_entries) != 1 or len(subdirectories) == 1:
        return bool(split_entries)
    child_names = {
        entry.name: {child.name for child in _list_visible_entries(entry.path) if _is_directory(child)}
        for entry in subdirectories
    }
    classes = child_names.pop(split_entries[0].name)
    return any(len(classes & names) > 1 for names in child_names.values())


def _read_classes(directory: str, split: str) -> list[Clip]:
    _check_no_top_level_audio(directory)
    skipped_paths: list[str] = []
    class_paths = {entry: [*find_audio_files(entry.path, skipped_paths)] for entry in _list_subdirectories(directory)}
    warn_skipped_files(skipped_paths)
    clips = [
        Clip(path, Path(path), normalise_label(entry.name), split)
        for entry, paths in class_paths.items()
        for path in paths
    ]
    if not clips:
        raise InputError(f"{directory} has no audio files. Expected one subdirectory of audio files per class.")
    if empty_directories := [entry.path for entry, paths in class_paths.items() if not paths]:
        logger.warning(f"these directories have no audio files, and are skipped:{format_item_list(empty_directories)}")
    first_clip_by_file: dict[str, Clip] = {}
    pairs = ((first_clip_by_file.setdefault(os.path.realpath(clip.path), clip), clip) for clip in clips)
    if conflicts := [f"{first.path} and {clip.path}" for first, clip in pairs if first.label != clip.label]:
        raise InputError(f"In {directory}, symbolic links put one file in two classes:{format_item_list(conflicts)}")
    return clips


def _check_no_top_level_audio(directory: str) -> None:
    entries = _list_visible_entries(directory)
    if paths := [entry.path for entry in entries if _has_audio_suffix(entry) and not _is_directory(entry)]:
        raise InputError(
            f"{directory} must contain one subdirectory per class. These files have no class:{format_item_list(paths)}"
        )


def _list_subdirectories(directory: str) -> list[os.DirEntry[str]]:
    """Returns the visible subdirectories, without symbolic links to `directory` or its ancestors."""
    real_path, entries = Path(directory).resolve(), _list_visible_entries(directory)
    return [entry for entry in entries if _is_directory(entry) and not real_path.is_relative_to(Path(entry).resolve())]


def _list_visible_entries(directory: str) -> list[os.DirEntry[str]]:
    entries = (entry for entry in os.scandir(directory) if entry.name[0] != ".")
    entries = (entry for entry in entries if entry.name.lower() not in _SYSTEM_DIRECTORIES)
    return sorted(entries, key=lambda entry: entry.name)


def _has_audio_suffix(entry: os.DirEntry[str]) -> bool:
    return Path(entry.name).suffix.lower() in SUFFIXES


def _is_directory(entry: os.DirEntry[str]) -> bool:
    return Path(entry.path).is_dir() if entry.is_symlink() else entry.is_dir()  # DirEntry raises on a cycle of links
