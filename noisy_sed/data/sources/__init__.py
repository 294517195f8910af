"""Resolves `data.source` to clips: a registered scheme, a directory or a manifest."""

import math
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from noisy_sed.clips import SPLITS, Clip, InMemoryAudio, Source
from noisy_sed.data.sources import directory, fsdnoisy18k, manifest
from noisy_sed.data.sources.manifest import ManifestOptions, columns, formats, kaldi
from noisy_sed.data.sources.split_names import SPLITS_BY_NAME
from noisy_sed.errors import InputError, format_item_list
from noisy_sed.io import files
from noisy_sed.registry import Registry


class SourceOptions(NamedTuple):
    """The settings that every reader receives."""

    cache_directory: Path  # for downloads and generated files; it may not exist yet
    subset: str  # `data.subset`, which selects the training clips of FSDnoisy18k
    manifest: ManifestOptions = ManifestOptions()


type SourceReader = Callable[[str, SourceOptions], Source]

SOURCES = Registry[SourceReader](
    "source",
    {
        "demo": "noisy_sed.data.sources.demo:read_demo",
        "fsdnoisy18k": "noisy_sed.data.sources.tfds:read_fsdnoisy18k",
        "tfds": "noisy_sed.data.sources.tfds:read_dataset",
    },
)
_SCHEMES_WITHOUT_LOCATION = ("demo", "fsdnoisy18k")
_AUDIO_DIRECTORY_PATTERN = re.compile(r"(^|[._])(audio|wavs?|clips)($|[._])", re.I)


def register_source(scheme: str, reader: SourceReader) -> None:
    """Makes `scheme` and `scheme:location` valid values of `data.source`.

    Args:
      scheme: A name of lower-case letters, digits and underscores.
      reader: `reader(location, options)` returns a `Source`. `location` is the text after the first colon, or "".
    """
    if not callable(reader):
        raise InputError(f"Expected a function reader(location, options) for the source {scheme!r}, got {reader!r}.")
    SOURCES.register(scheme, reader)


def read_source(name: str, options: SourceOptions) -> Source:
    """Lists the labelled clips of a data set.

    Args:
      name: `scheme`, `scheme:location`, or the path of a directory or manifest. A plain `scheme` takes precedence over
        a path of that name, and an existing path takes precedence over `scheme:location`.
      options: Passed to the reader of the scheme.
    """
    scheme, _, location = name.partition(":")
    path = files.expand_local_path(name)
    if _is_scheme(name):
        source = SOURCES[scheme](location, options)
        if scheme not in SOURCES.builtin_names:
            _check_source(scheme, source)
        return source
    if fsdnoisy18k.is_unpacked(path):
        return fsdnoisy18k.read_unpacked(path, options.subset)
    if path.is_file():
        return Source(name, manifest.read_manifest(path, options=options.manifest))
    requested_columns = options.manifest.columns
    if path.is_dir() and requested_columns.get("label") != "" and formats.find_metadata_files(path, requested_columns):
        clips = manifest.read_manifest(path, options=options.manifest)
        _check_metadata_labels(path, clips, requested_columns)
        return Source(name, clips)
    if path.is_dir():
        clips = directory.read_directory(_expand_home(name))
        _check_class_names(path, {clip.label for clip in clips})
        return Source(name, clips)
    schemes = ", ".join(SOURCES).replace("tfds", "tfds:NAME", 1)
    raise InputError(
        f"config.data.source: there is no directory or file {name}. "
        f"Expected a directory with one subdirectory per class, a manifest, or one of {schemes}."
    )


def read_unlabelled_clips(name: str, options: ManifestOptions | None = None) -> list[Clip]:
    """Lists the clips of the audio file, directory or manifest `name`, without labels. `options` are for a manifest."""
    name = _expand_home(name)
    path = Path(name)
    if os.path.isfile(path / kaldi.RECORDINGS_FILE):  # noqa: PTH113  never raises
        path /= kaldi.RECORDINGS_FILE
    if path.is_dir():
        skipped_paths: list[str] = []
        audio_paths = list(directory.find_audio_files(name, skipped_paths, include_unreadable=True))
        directory.warn_skipped_files(skipped_paths)
        if not audio_paths:
            raise InputError(f"{name} has no audio files.")
        return [Clip(audio_path, Path(audio_path)) for audio_path in audio_paths]
    if path.suffix.lower() in formats.SUFFIXES:
        return manifest.read_manifest(path, labelled=False, options=options)
    return [Clip(name, path)]


def _check_metadata_labels(path: Path, clips: list[Clip], requested_columns: Mapping[str, str]) -> None:
    """Raises an `InputError` if the classes of `clips` could be their directories, or a column such as `language`."""
    row = clips[0].manifest_row
    if (
        row
        and "file_name" in row.header
        and columns.is_recognised(row.header, row.column_indices, "label", requested_columns)
    ):
        directories = (
            [name for name in Path(clip.path).parts[:-1] if name.lower() not in SPLITS_BY_NAME] for clip in clips
        )
        pairs = {(tuple(names[:1]), clip.label) for names, clip in zip(directories, clips, strict=True)}
        if 1 < len(dict(pairs)) < len(pairs):
            raise InputError(
                f"The classes of {path} could be its subdirectories, or the column "
                f"{row.header[row.column_indices['label']]!r} of its metadata. Set config.data.columns.label to that "
                "name, or to an empty value for the subdirectories."
            )


def _check_class_names(path: Path, names: set[str]) -> None:
    """Raises an `InputError` if the subdirectories `names` of `path` are a data set's audio or folds."""
    if all(re.fullmatch(r"fold[_ -]?\d+", name, re.I) for name in names):
        raise InputError(f"The subdirectories of {path} are folds. Set config.data.source to the table of labels.")
    if not any(_AUDIO_DIRECTORY_PATTERN.search(name) for name in names):
        return
    table_paths = sorted(file for pattern in ("*.[ct]sv", "*/*.[ct]sv", "*/*/*.tsv") for file in path.glob(pattern))
    if manifests := [file for file in table_paths if all(columns.score_header(formats.read_header(file), {}))]:
        raise InputError(
            f"The subdirectories of {path} are not named after classes. Set config.data.source to the table of "
            f"labels:{format_item_list(manifests)}"
        )


def _is_scheme(name: str) -> bool:
    scheme, separator, location = name.partition(":")
    if not separator:
        return scheme in SOURCES and scheme != "tfds"  # which needs a location, so plain "tfds" is a path
    accepts_location = scheme in SOURCES and scheme not in _SCHEMES_WITHOUT_LOCATION
    return accepts_location and bool(location) and not os.path.lexists(name)


def _expand_home(name: str) -> str:
    """Expands a leading ~. Other names are not normalised, because outputs repeat paths as the user wrote them."""
    return str(files.expand_local_path(name)) if name.startswith("~") else name


def _check_source(scheme: str, source: object) -> None:
    """Raises an `InputError` unless `source`, the result of a user's reader, is valid."""
    prefix = f"The reader of the source {scheme!r} returned"
    if not isinstance(source, Source):
        raise InputError(f"{prefix} {type(source).__name__}: expected a noisy_sed.clips.Source.")
    if not isinstance(source.name, str):
        raise InputError(f"{prefix} an invalid Source.name: expected a string, got {type(source.name).__name__}.")
    if not isinstance(source.clips, list):
        raise InputError(f"{prefix} an invalid Source.clips: expected a list, got {type(source.clips).__name__}.")
    if not source.clips:
        raise InputError(f"{prefix} no clips.")
    errors = [f"clips[{index}]{error}" for index, clip in enumerate(source.clips) for error in _find_clip_errors(clip)]
    if errors:
        raise InputError(f"{prefix} invalid clips:{format_item_list(errors)}")


def _find_clip_errors(clip: object) -> Iterator[str]:
    if not isinstance(clip, Clip):
        yield f": expected a noisy_sed.clips.Clip, got {type(clip).__name__}."
        return
    is_in_memory = isinstance(clip.audio, InMemoryAudio) and bool(clip.audio.digest)
    checks = [
        ("path", isinstance(clip.path, str), "a string"),
        ("audio", is_in_memory or isinstance(clip.audio, Path), "a pathlib.Path, or InMemoryAudio with a digest"),
        ("label", isinstance(clip.label, str) and bool(clip.label), "a non-empty string"),
        ("split", clip.split in SPLITS, f"one of {', '.join(SPLITS)}"),
        ("group", isinstance(clip.group, str), "a string"),
        ("verified", isinstance(clip.verified, bool), "a bool"),
    ]
    for field in ("start_s", "end_s"):
        if (time_s := getattr(clip, field)) is None:
            continue
        is_valid = isinstance(time_s, numbers.Real) and 0 <= float(time_s) < math.inf
        checks.append((field, is_valid, "None or a non-negative number"))
        checks.append((field, not is_in_memory, "None, because InMemoryAudio is always read in full"))
    if clip.end_s is not None and all(is_valid for _, is_valid, _ in checks):
        checks.append(("end_s", clip.end_s > (clip.start_s or 0), f"more than start_s={clip.start_s or 0}"))
    for field, is_valid, expected in checks:
        if not is_valid:
            yield f".{field}: expected {expected}, got {getattr(clip, field)!r}."
