"""Finds the rows of a manifest that contradict each other, or leak held-out audio into training."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from noisy_sed.clips import Clip


def find_group_conflicts(clips_by_line: Mapping[str, Clip]) -> Iterator[str]:
    """Yields a message for each row that puts a group in a second split."""
    first_line_by_group: dict[str, str] = {}
    for line, clip in clips_by_line.items():
        first_line = first_line_by_group.setdefault(clip.group, line)
        if clip.group and (first_split := clips_by_line[first_line].split) != clip.split:
            yield f"lines {first_line} and {line}: group {clip.group!r} is in both {first_split} and {clip.split}."


def find_audio_conflicts(clips_by_line: Mapping[str, Clip], real_paths: Sequence[str]) -> Iterator[str]:
    """Yields a message for identical ranges with two labels, and for overlapping ranges in two splits.

    `real_paths` identifies the file of each clip.
    """
    clips_by_file: dict[str, dict[str, Clip]] = defaultdict(dict)
    for real_path, (line, clip) in zip(real_paths, clips_by_line.items(), strict=True):
        clips_by_file[real_path][line] = clip
    for file_clips in clips_by_file.values():
        if len(file_clips) > 1:
            yield from _find_segment_conflicts(file_clips)


def _find_segment_conflicts(clips_by_line: Mapping[str, Clip]) -> Iterator[str]:
    first_line_by_range: dict[tuple[float, float], str] = {}
    latest_end_by_split: dict[str, tuple[float, str]] = {}  # the time, and its line
    for line, clip in sorted(clips_by_line.items(), key=lambda item: item[1].start_s or 0):
        start_s, end_s = clip.start_s or 0, clip.end_s or math.inf
        first_line = first_line_by_range.setdefault((start_s, end_s), line)
        if (first_label := clips_by_line[first_line].label) != clip.label:
            yield f"lines {first_line} and {line}: {clip.path} is both {first_label!r} and {clip.label!r}."
        for split, (latest_end_s, other_line) in latest_end_by_split.items():
            if split != clip.split and latest_end_s > start_s:
                yield f"lines {other_line} and {line}: the same audio of {clip.path} is in {split} and {clip.split}."
        latest_end_by_split[clip.split] = max(latest_end_by_split.get(clip.split, (0, "")), (end_s, line))
