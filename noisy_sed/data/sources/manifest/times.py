"""Checks that the time columns of a manifest are offsets in its audio files."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from noisy_sed.audio.decoding import read_duration_s
from noisy_sed.clips import Clip
from noisy_sed.data.sources.manifest.table import Table
from noisy_sed.errors import InputError
from noisy_sed.io import workbooks

_SAMPLED_CLIP_COUNT = 15
_DURATION_TOLERANCE_S = 0.06  # covers the padding of an MP3 encoder
_KEYS = "config.data.columns.start_s and config.data.columns.end_s"


def has_source_times(table: Table, clips: Sequence[Clip]) -> bool:
    """Returns whether the ranges of `clips` locate each file in a longer recording, from which it was cut.

    Raises:
      InputError: Most ranges are neither that, nor within their files.
    """
    ranged_clips = [clip for clip in clips if clip.end_s]
    # A range from 0 that is as long as its file fits both meanings.
    offset_clips = [clip for clip in ranged_clips if (clip.start_s or 0) > 2 * _DURATION_TOLERANCE_S]
    sample, durations_s = offset_clips or ranged_clips, {}
    for clip in sample[:: len(sample) // _SAMPLED_CLIP_COUNT + 1]:
        with contextlib.suppress(InputError):  # reported when the audio is read
            durations_s[clip] = read_duration_s(Path(str(clip.audio)))
    errors_s = [abs((clip.end_s or 0) - (clip.start_s or 0) - duration_s) for clip, duration_s in durations_s.items()]
    if offset_clips and 2 * sum(error_s < _DURATION_TOLERANCE_S for error_s in errors_s) > len(durations_s):
        return True
    late_clips = [clip for clip, duration_s in durations_s.items() if (clip.end_s or 0) > duration_s + 1]
    if 2 * len(late_clips) > len(durations_s):
        clip = late_clips[0]
        raise InputError(
            f"In {table.path}, most ranges exceed their files: {clip.path} lasts {durations_s[clip]:.3f} s, and its "
            f"range is {clip.start_s or 0:g} to {clip.end_s:g} s. Convert the times to seconds. If they are not "
            f"offsets in the files, set {_KEYS} to empty values."
        )
    return False


def check_workbook_times(table: Table, time_cells: Iterable[str]) -> None:
    """Raises an `InputError` if the `time_cells` of a workbook are all whole minutes: Excel reads 0:05 as 0:05:00."""
    cells = set(time_cells) - {"", "0"}
    if (
        table.path.suffix.lower() in workbooks.SUFFIXES
        and cells
        and all(re.fullmatch(r"\d+:\d\d:00", c) for c in cells)
    ):
        raise InputError(
            f"In {table.path}, every time is a whole number of minutes, such as {max(cells)}. A spreadsheet stores "
            f"0:05 as 5 minutes, so enter seconds instead. If the times are right, name their columns in {_KEYS}."
        )
