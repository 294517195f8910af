"""Controlled label noise on the training and validation clips of any source."""

import dataclasses
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from noisy_sed.clips import Clip, Source
from noisy_sed.data import splits
from noisy_sed.errors import InputError, format_item_list

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Noise:
    """The `noise` config keys. Each rate is the fraction of a split's clips that get that kind of wrong label.

    Attributes:
      external_clips: The out-of-vocabulary clips of `noise.source`. By default they come from left-out classes.
    """

    symmetric: float = 0.0
    pair: float = 0.0
    out_of_vocabulary: float = 0.0
    seed: int = 0
    left_out_classes: Sequence[str] = ()
    external_clips: Sequence[Clip] | None = None

    @property
    def rates(self) -> dict[str, float]:
        return {kind: getattr(self, kind) for kind in ("symmetric", "pair", "out_of_vocabulary")}

    @property
    def is_enabled(self) -> bool:
        return any(self.rates.values()) or bool(self.left_out_classes)

    @property
    def selects_left_out_classes(self) -> bool:
        """Whether out-of-vocabulary clips come from classes that the draw selects."""
        return bool(self.out_of_vocabulary) and self.external_clips is None and not self.left_out_classes

    def list_replacement_clips(self, source: Source, classes: Sequence[str]) -> list[Clip]:
        """Returns the clips that are out of vocabulary when `source` is restricted to `classes`."""
        clips = self.external_clips
        if clips is None:
            clips = [clip for clip in source.clips if clip.label not in classes and clip.split != "test"]
        # A replacement gets another label and split, which its manifest row and its verification do not describe.
        return [
            dataclasses.replace(clip, group=clip.group or clip.path, true_label="", verified=False, manifest_row=None)
            for clip in clips
        ]

    def create_source(self, source: Source, noisy_clips: list[Clip]) -> Source:
        """Returns `source` with `noisy_clips`, and with a name that describes the noise."""
        kinds = [f"{100 * rate:.3g}% {kind.replace('_', ' ')}" for kind, rate in self.rates.items() if rate]
        name = f"{source.name} with {' and '.join(kinds) or 'no'} noise (seed {self.seed})"
        kept_labels = {label for clip in noisy_clips for label in (clip.label, clip.true_label)}
        if left_out_classes := sorted({clip.label for clip in source.clips} - kept_labels):
            name += f", without {', '.join(left_out_classes)}"
        return dataclasses.replace(
            source, name=name, clips=noisy_clips, low_noise_classes=(), has_reference_results=False
        )


class _TooFewClipsError(InputError):
    """There are fewer out-of-vocabulary clips than the rate needs."""


def inject_noise(source: Source, noise: Noise, validation_fraction: float) -> Source:
    """Draws the validation split, and then corrupts the labels of train and of validation, each at the exact rates.

    Args:
      source: The clips with their true labels.
      noise: The rates and the seed.
      validation_fraction: Of each class, if `source` has no validation split.

    Returns:
      The clips in their original order, each with its `true_label`. An out-of-vocabulary clip replaces a clip, takes
      its label, and has an empty `true_label`. Verified clips count towards the rates, but are never corrupted.
    """
    rng = np.random.default_rng(noise.seed)
    shuffled_classes = rng.permutation(splits.list_classes(source)).tolist()
    if unknown_classes := set(noise.left_out_classes) - set(shuffled_classes):
        raise InputError(
            f"config.noise.left_out_classes names {min(unknown_classes)!r}, but the classes are:"
            f"{format_item_list(sorted(shuffled_classes))}"
        )
    error = InputError(
        f"{source.name} has fewer than two classes besides the left-out ones. "
        "Provide out-of-vocabulary clips in config.noise.source."
    )
    for left_out_classes in _propose_left_out_classes(source, noise, shuffled_classes):
        if len(classes := sorted(set(shuffled_classes) - set(left_out_classes))) < 2:
            break
        clips = [dataclasses.replace(clip, true_label=clip.label) for clip in source.clips if clip.label in classes]
        clips = splits.assign_validation_split(source.name, clips, validation_fraction)
        replacements = noise.list_replacement_clips(source, classes)
        try:
            for split in ("train", "validation"):
                _corrupt_split(clips, split, classes, replacements, noise, rng)
        except _TooFewClipsError as too_few_clips:
            error = too_few_clips
        else:
            return noise.create_source(source, clips)
    raise error


def _propose_left_out_classes(source: Source, noise: Noise, classes: list[str]) -> Iterator[Sequence[str]]:
    """Yields the configured classes or else ever more of `classes`, from the fewest whose clips cover the rate.

    More are needed if a group is only partly used, since the other split cannot have the remainder.
    """
    if not noise.selects_left_out_classes:
        yield noise.left_out_classes
        return
    class_sizes = Counter(clip.label for clip in source.clips if clip.split != "test")
    totals = np.cumsum([class_sizes[name] for name in classes])
    min_count = np.argmax(totals >= noise.out_of_vocabulary * (totals[-1] - totals)) + 1
    yield from (classes[:count] for count in range(min_count, len(classes)))


def _corrupt_split(
    clips: list[Clip], split: str, classes: list[str], replacements: list[Clip], noise: Noise, rng: np.random.Generator
) -> None:
    # One order serves every rate, so a higher rate corrupts a superset of the clips that a lower one does.
    indices = rng.permutation([index for index, clip in enumerate(clips) if clip.split == split]).astype(int)
    offsets = rng.integers(1, len(classes), len(indices))
    symmetric_end, flipped_end, noisy_end = np.rint(len(indices) * np.cumsum([*noise.rates.values()])).astype(int)
    offsets[symmetric_end:] = 1
    if len(indices := indices[[not clips[index].verified for index in indices]]) < noisy_end:
        raise InputError(
            f"config.noise must corrupt {noisy_end:,} {split} clips, but only {len(indices):,} are not verified. "
            "Lower the rates, or rename the manifest's column `verified` to have it ignored."
        )
    for index, offset in zip(indices[:flipped_end], offsets, strict=False):
        label = classes[(classes.index(clips[index].label) + offset) % len(classes)]
        clips[index] = dataclasses.replace(clips[index], label=label)
    other_clips = [clip for clip in clips if clip.split != split]
    drawn_clips = _draw_replacements(replacements, count := noisy_end - flipped_end, other_clips, noise.seed)
    if len(drawn_clips) < count and clips[indices[0]].given_split and not noise.selects_left_out_classes:
        # Train may have taken the only recording. A drawn validation split then takes its unused clips.
        used_clips = {(clip.audio, clip.start_s, clip.end_s) for clip in (*other_clips, *drawn_clips)}
        unused_clips = [clip for clip in replacements if (clip.audio, clip.start_s, clip.end_s) not in used_clips]
        if len(drawn_clips := (drawn_clips + unused_clips)[:count]) == count:
            logger.warning(
                "there are so few out-of-vocabulary recordings that train and validation have one in common."
            )
    if len(drawn_clips) < count:
        raise _TooFewClipsError(
            f"config.noise.out_of_vocabulary needs {count:,} more replacement clips, but {len(drawn_clips):,} are "
            "available. Lower the rate, or add to config.noise.source or config.noise.left_out_classes."
        )
    for index, drawn in zip(indices[flipped_end:noisy_end], drawn_clips, strict=True):
        original = clips[index]
        clips[index] = dataclasses.replace(drawn, label=original.label, split=split, given_split=original.given_split)


def _draw_replacements(candidates: Sequence[Clip], count: int, other_clips: Sequence[Clip], seed: int) -> list[Clip]:
    """Draws up to `count` of `candidates` group by group, without a group or file that `other_clips` have."""
    used = {name for clip in other_clips for name in (clip.group, clip.audio)}
    groups = defaultdict(list)
    for clip in candidates:
        if used.isdisjoint((clip.group, clip.audio)):
            groups[clip.group].append(clip)
    group_clips = list(groups.values())
    order = np.random.default_rng(seed).permutation(len(group_clips))
    return list(itertools.chain.from_iterable(group_clips[index] for index in order))[:count]
