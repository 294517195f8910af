"""FSDnoisy18k's layout and subsets (Fonseca, Plakal, Ellis, Font, Favory and Serra; CC BY 4.0)."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from noisy_sed.clips import Clip, Source
from noisy_sed.io import tables

NAME = "FSDnoisy18k"
FLAGS = ("manually_verified", "noisy_small")
LOW_NOISE_CLASSES = (
    "Bass_guitar", "Clapping", "Crash_cymbal", "Engine", "Fire", "Rain", "Slam", "Walk_or_footsteps", "Wind"
)  # fmt: skip
_FLAGS_BY_SUBSET = {
    "noisy": {"manually_verified": 0},
    "clean": {"manually_verified": 1},
    "noisy_small": {"noisy_small": 1},
    "all": {},
}


def is_unpacked(directory: Path) -> bool:
    """Returns whether `directory` contains the unpacked FSDnoisy18k archives."""
    return (directory / f"{NAME}.meta").is_dir()


def read_unpacked(directory: Path, subset: str) -> Source:
    """Returns the test clips and the training clips of `subset`, from the unpacked archives in `directory`."""
    clips_with_rows = (
        (Clip(str(directory / row["id"]), directory / row["id"], row["label"], split), row)
        for split in ("train", "test")
        for row in read_metadata(directory, split)
    )
    return select_subset(clips_with_rows, subset, str(directory))


def read_metadata(directory: Path, split: str) -> Iterator[dict[str, Any]]:
    """Yields the `id` (the path in the archive), `label` and `FLAGS` of each clip of `split`, in published order."""
    required_columns = ("fname", "label", *(FLAGS if split == "train" else ()))
    for _, row in tables.read_records(directory / f"{NAME}.meta" / f"{split}.csv", required_columns):
        flags = {flag: int(row.get(flag) == "1") for flag in FLAGS}
        yield {"id": f"{NAME}.audio_{split}/{row['fname']}", "label": row["label"], **flags}


def select_subset(clips_with_rows: Iterable[tuple[Clip, Mapping[str, Any]]], subset: str, origin: str) -> Source:
    """Returns the test clips, and the training clips of a subset.

    Args:
      clips_with_rows: Each clip with its row from `read_metadata`.
      subset: "noisy", "clean", "noisy_small" or "all".
      origin: Where the clips were read from, for the name of the source.
    """
    required_flags = _FLAGS_BY_SUBSET[subset].items()
    clips = [
        clip
        for clip, row in clips_with_rows
        if clip.split == "test" or all(row[flag] == value for flag, value in required_flags)
    ]
    return Source(
        f"{NAME}, subset {subset} ({origin})",
        clips,
        LOW_NOISE_CLASSES,
        is_benchmark=True,
        is_paper_dataset=True,
        has_reference_results=subset == "noisy",
    )
