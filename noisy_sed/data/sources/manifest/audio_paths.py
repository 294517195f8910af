"""Finds the audio files that a manifest names, also where a data set keeps them in another directory."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from noisy_sed.data.sources.directory import find_audio_files
from noisy_sed.data.sources.manifest.cells import split_words
from noisy_sed.data.sources.manifest.table import Table
from noisy_sed.data.sources.split_names import SPLITS_BY_NAME
from noisy_sed.errors import InputError
from noisy_sed.io import files

logger = logging.getLogger(__name__)

_METADATA_DIRECTORY_PATTERN = re.compile(
    r"(.*[._ -])?(meta|metadata|ground_?truth|setup|annotations?|labels?|lists?|splits?|csvs?|manifests?)", re.I
)
_MAX_PARENT_LEVELS, _MAX_SEARCH_DEPTH = 3, 5
_PROBE_COUNT = 100


def locate_audio_files(
    table: Table, names: Sequence[str], directory_name: str | os.PathLike[str], needs_audio: bool
) -> list[Path]:
    """Returns the path of each of `names`, which are the path cells of `table`. The files need not exist.

    Args:
      table: The manifest. Relative names start from its directory, if one of them exists there.
      names: One per row.
      directory_name: Replaces that directory, unless it is empty.
      needs_audio: Whether to look for the files nearby if none is found, even without `directory_name`.
    """
    audio_directory = files.expand_local_path(directory_name) if directory_name else None
    if audio_directory and not audio_directory.is_dir():
        raise InputError(f"config.data.audio_directory: there is no directory {directory_name}.")
    root = audio_directory or table.directory
    # A cleaned manifest is relative to itself, even if the config of its source has an audio directory.
    for directory in dict.fromkeys([root, table.directory]):
        if _has_any_file(directory, names):
            return [resolve_audio_path(directory, name) for name in names]
    for search_root in _list_search_roots(table, audio_directory) if needs_audio or audio_directory else ():
        if paths := _search_directory(search_root, table, names):
            return paths
    if needs_audio and not audio_directory:
        # Kaldi's paths, for one, start from the directory in which its scripts run.
        nested_names = [name for name in names[:_PROBE_COUNT] if re.search(r"\w[/\\]", name)]
        for directory in (*table.directory.absolute().parents[:_MAX_PARENT_LEVELS], Path()):
            if _has_any_file(directory, nested_names):
                logger.info(f"The paths of {table.path} start from {directory}.")
                return [resolve_audio_path(directory, name) for name in names]
        logger.warning(f"no audio file of {table.path} was found. config.data.audio_directory says where they are.")
    return [resolve_audio_path(root, name) for name in names]


def resolve_audio_path(directory: Path, name: str) -> Path:
    """Returns the variant of `name` that exists. Windows writes backslashes, and macOS decomposes accents."""
    posix_name = name.replace("\\", "/")
    variants = name, posix_name, unicodedata.normalize("NFC", posix_name), unicodedata.normalize("NFD", posix_name)
    # Encoding as UTF-8 gives a name the same bytes in every locale.
    paths = {
        variant: directory / files.expand_local_path(os.fsdecode(variant.encode(errors="replace")))
        for variant in dict.fromkeys(variants)
    }
    existing_paths = filter(os.path.lexists, paths.values()) if len(paths) > 1 else ()
    return next(iter(existing_paths), paths[posix_name])


def _has_any_file(directory: Path, names: Sequence[str]) -> bool:
    sample = names[:: len(names) // _PROBE_COUNT + 1]
    return any(os.path.isfile(resolve_audio_path(directory, name)) for name in sample)  # noqa: PTH113  never raises


def _list_search_roots(table: Table, audio_directory: Path | None) -> Iterator[Path]:
    """Yields the manifest's directory, and the root of the data set if the manifest is under a name such as `meta`."""
    yield audio_directory or table.directory
    directory = table.directory.absolute()
    for ancestor in () if audio_directory else [directory, *directory.parents][:_MAX_PARENT_LEVELS]:
        if _METADATA_DIRECTORY_PATTERN.fullmatch(ancestor.name):
            yield Path(os.path.normpath(table.directory / os.path.relpath(ancestor.parent, directory)))


def _search_directory(root: Path, table: Table, names: Sequence[str]) -> list[Path] | None:
    """Returns the file under `root` whose path ends with each of `names`, or None unless most have one."""
    paths_by_name = defaultdict(list)
    for file in find_audio_files(str(root), include_unreadable=True, max_depth=_MAX_SEARCH_DEPTH):
        path = Path(file)
        for key in {path.name, path.stem}:
            paths_by_name[unicodedata.normalize("NFC", key)].append(path)
    table_words = set(split_words(os.path.relpath(table.path.with_suffix(""), root)))
    table_splits = _find_splits(table_words)
    scores: list[dict[Path, int]] = []  # of each row's candidates: the words that their directory has in common with it
    for name, row in zip(names, table.rows, strict=True):
        relative_path = PurePosixPath(unicodedata.normalize("NFC", name.replace("\\", "/")))
        words_by_path = {
            path: set(split_words(str(path.parent.relative_to(root))))
            for path in paths_by_name.get(relative_path.name, ())
            if path.parent.parts[::-1][: len(relative_path.parts) - 1] == relative_path.parent.parts[::-1]
        }
        row_words = table_words.union(split_words(" ".join(cell for cell in row if cell != name)))
        scores.append(
            {
                path: len(words & row_words)
                for path, words in words_by_path.items()
                if not (table_splits and (splits := _find_splits(words)) and splits != table_splits)
            }
        )
    if 2 * sum(map(bool, scores)) <= len(scores):
        return None
    # If the directory tells files of one name apart, a lone file in another directory is not the row's either.
    min_score = min((max(row_scores.values()) for row_scores in scores if len(row_scores) > 1), default=0)
    paths = []
    for name, line, row_scores in zip(names, table.lines, scores, strict=True):
        best_score = max(min_score, *row_scores.values(), 0)
        best_paths = [path for path, score in row_scores.items() if score == best_score]
        if len(best_paths) > 1:
            raise InputError(
                f"{table.path}, line {line}: {name} could be {best_paths[0]} or {best_paths[1]}. "
                "Set config.data.audio_directory to the directory of the right one, or give its full name."
            )
        paths.append(best_paths[0] if best_paths else resolve_audio_path(root, name))
    found_directories = {path.parent.absolute() for path, row_scores in zip(paths, scores, strict=True) if row_scores}
    logger.info(f"The audio of {table.path} is in {os.path.commonpath(found_directories)}.")
    return paths


def _find_splits(words: set[str]) -> set[str]:
    """Returns which of train and test `words` name. The files of test.csv are not those of train/ with equal names."""
    return {SPLITS_BY_NAME.get(word, "") for word in words} & {"train", "test"}
