"""Clips, and the sources that list them."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

SPLITS = ("train", "validation", "test")


class InMemoryAudio(NamedTuple):
    """Audio that is not a file, such as a record of a TFDS data set."""

    digest: str  # identifies the content in the feature store
    read: Callable[[], tuple[np.ndarray, int]]  # returns [samples] or [samples, channels], and the sample rate


class ManifestRow(NamedTuple):
    """A row of a manifest, as the user wrote it."""

    header: Sequence[str]
    cells: Sequence[str]
    column_indices: Mapping[str, int]  # by role, such as "label"


@dataclasses.dataclass(frozen=True, slots=True)
class Clip:
    """A recording or a time range of one, with its label."""

    path: str  # as written in the source
    audio: Path | InMemoryAudio
    label: str = ""
    split: str = "train"
    group: str = ""  # clips of one group stay in one split
    start_s: float | None = None
    end_s: float | None = None
    true_label: str | None = None  # set by noise injection; empty for an out-of-vocabulary clip
    vector: np.ndarray | None = dataclasses.field(default=None, compare=False)  # a precomputed embedding
    given_split: str = ""  # the source's split, if `split` has been reassigned
    verified: bool = False  # a person confirmed the label
    manifest_row: ManifestRow | None = dataclasses.field(default=None, compare=False)
    inferred_group: str = ""  # set by `data.infer_groups`, for a clip without a given group
    original_audio: str = ""  # the audio key of an earlier clip, if this one is the same recording in another encoding

    def reassign_split(self, split: str) -> Clip:
        """Returns a copy in `split` that remembers the source's split."""
        return dataclasses.replace(self, split=split, given_split=self.given_split or self.split)


class ClipRecord(NamedTuple):
    """A clip as a run directory stores it."""

    path: str
    start_s: float | None
    end_s: float | None
    label: str
    split: str
    group: str
    true_label: str | None
    given_split: str
    audio: str  # the audio key, which identifies the content
    file: str | None  # the absolute path at training time
    verified: bool = False
    inferred_group: str = ""
    original_audio: str = ""

    @classmethod
    def from_clip(cls, clip: Clip, audio_key: str) -> Self:
        """Returns the record of `clip`, whose content has `audio_key`."""
        file = str(clip.audio.absolute()) if isinstance(clip.audio, Path) else None
        fields = clip.path, clip.start_s, clip.end_s, clip.label, clip.split, clip.group, clip.true_label
        annotations = clip.verified, clip.inferred_group, clip.original_audio
        return cls(*fields, clip.given_split or clip.split, audio_key, file, *annotations)

    @property
    def duplicate_key(self) -> str:
        """Equal for clips with the same decoded audio."""
        return self.original_audio or self.audio

    @property
    def identity(self) -> tuple[str, ...]:
        """The fields that must not change when a run resumes. An unverified clip has those of format version 1."""
        return self.audio, self.label, self.split, *["verified"] * self.verified


def list_groups(clips: Iterable[Clip | ClipRecord]) -> list[str]:
    """Returns the inferred or else the given group of each of `clips`, or "" for none."""
    return [clip.inferred_group or clip.group for clip in clips]


@dataclasses.dataclass(frozen=True)
class Source:
    """The labelled clips of a data set."""

    name: str  # reported with every result
    clips: list[Clip]
    low_noise_classes: tuple[str, ...] = ()  # the default of `smoothing.low_noise_classes`
    is_benchmark: bool = False  # the splits are kept, without excluding duplicates or inferring groups
    is_paper_dataset: bool = False  # FSDnoisy18k, on which the settings of Fonseca et al. (2019) stay unchanged
    has_reference_results: bool = False  # the accuracies of Fonseca et al. (2019) apply
    is_restored: bool = False  # the splits and duplicates are those of a stored run
    skipped: tuple[tuple[Clip, str], ...] = ()  # unreadable clips that were removed, each with the reason
