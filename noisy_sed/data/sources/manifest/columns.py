"""Decides which column of a manifest has which role. What is ambiguous is an error that names the key to set."""

import functools
import re
import shlex
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import PureWindowsPath

from noisy_sed.audio.decoding import SUFFIXES
from noisy_sed.data.sources.manifest import cells, lookalikes
from noisy_sed.data.sources.manifest.table import Table
from noisy_sed.data.sources.split_names import SPLITS_BY_NAME
from noisy_sed.errors import InputError
from noisy_sed.settings import AUTO

ROLES = ("path", "label", "split", "group", "start_s", "end_s")

_PREFIX = "(t|time|seg|segment|clip|event|call|window|audio)?"
_UNIT = "(time)?(in)?(s|secs?|seconds|ms|msec|millis|milliseconds|h*mmss)?"
# Patterns of lower-case names without punctuation. The first pattern of a role that matches a column is used.
_ALIASES = {
    "path": (
        "path",
        "(audio|wav|mp3|flac|sound|clip|slice|relative|full|begin|recording)?(file|file(name|path)|path)|fname"
        "|audio|wav|(audio|wav|clip)name",
        "name|(item|clip|recording|file|audio|yt)?id|clip|recording",
    ),
    "label": (
        "label",
        "primarylabel",
        "(class|scene|event|positive|sound)?labels?(name|id)?|(sound)?(class|category|target)(name|id)?|classes|tags?"
        "|species(code|name|id)?|ebirdcode|(scientific|common)name|hasbird|annotation|groundtruth"
        "|(utt2)?(lang|language|dialect|emotion|genre|intent|keyword|instrument|diagnosis)|utt2(label|class|category)",
    ),
    "split": ("split", "(data|dataset|traintest|trainvaltest)?(splits?|(sub)?set|partition)(name|type)?|traintest"),
    "group": (
        "group",
        "(groups?|speaker|spk|actor|patient|subject|participant|session|recording)(id)?|(src|source)file"
        "|clientid|fsid|identifier|utt2spk",
    ),
    "start_s": ("starts", f"{_PREFIX}(start|begin|onset){_UNIT}|(t|time|clip)?from{_UNIT}|(t|x|time)mins?"),
    "end_s": ("ends", f"{_PREFIX}(end|stop|offset){_UNIT}|(t|time|clip)?to{_UNIT}|(t|x|time)maxs?"),
    "duration_s": (f"{_PREFIX}(duration|dur|length){_UNIT}",),
    "file_offset_s": ("fileoffsets",),  # in a Raven table of several files, whose times run through all of them
    "verified": ("verified",),
}
_SPLIT_NAMES_IF_VALID = "usage|mode|phase|stage|fold"  # these also have other meanings
_SPLIT_FLAG_PATTERN = re.compile(f"(?:is|in|for|usefor)?({'|'.join(SPLITS_BY_NAME)})(?:set|split)?")
_UNSUPPORTED_UNIT_PATTERN = re.compile(r".*(sample|frame|minute|hour|(start|begin|onset|end|stop|offset)_?min)s?")
_MIN_RECOGNISED_GROUPS = 4


def normalise_column_name(name: str) -> str:
    """Returns `name` in lower case, with its words joined by underscores: "Start (s)" becomes start_s."""
    return "_".join(re.findall(r"[^\W_]+", name.lower()))


def is_audio_name(cell: str) -> bool:
    """Returns whether `cell` ends with the suffix of an audio file."""
    return cell[cell.rfind(".") :].lower() in SUFFIXES


def is_alias(name: str, role: str) -> bool:
    """Returns whether the column name `name` is a usual one for `role`."""
    return _rank_name(name, role) > 0


def score_header(header: Sequence[str], requested: Mapping[str, str]) -> tuple[int, int]:
    """Returns how well the best cell of `header` names a path column, and a label column. 0 means not at all."""

    def score_role(role: str) -> int:
        if (name := requested.get(role, AUTO)) != AUTO and _find_index(header, name) is not None:
            return len(_ALIASES[role]) + 1
        return max((_rank_name(cell, role) for cell in header), default=0)

    return score_role("path"), score_role("label")


def get_seconds_per_unit(name: str) -> float:
    """Returns the unit of the time column `name`."""
    return 1e-3 if re.fullmatch(".*(ms|msec|millis|milliseconds)", normalise_column_name(name)) else 1


def get_flagged_split(name: str) -> str | None:
    """Returns the split whose clips a boolean column `name`, such as `is_test`, marks."""
    match = _SPLIT_FLAG_PATTERN.fullmatch(normalise_column_name(name).replace("_", ""))
    return match and SPLITS_BY_NAME[match[1]]


def is_recognised(header: Sequence[str], indices: Mapping[str, int], role: str, requested: Mapping[str, str]) -> bool:
    """Returns whether `indices` give `role` to a column of `header` through an alias: not by its name or by request."""
    return (
        role in indices and requested.get(role, AUTO) == AUTO and normalise_column_name(header[indices[role]]) != role
    )


def select_columns(table: Table, requested: Mapping[str, str], labelled: bool) -> dict[str, int]:
    """Returns the column index of each of `ROLES` that `table` has, and of the other roles in `_ALIASES`.

    Args:
      table: A table with at least one row.
      requested: A column name by role. "" means that no column has the role, and "auto" is the default.
      labelled: If false, no label, split or `verified` column is selected.
    """
    selector = _ColumnSelector(table, requested)
    selector.select_path()
    if labelled:
        selector.select_role("verified")
        selector.select_label()
        selector.select_split()
    selector.select_times()
    selector.select_group(labelled)
    return selector.indices


@functools.lru_cache(1024)
def _rank_name(name: str, role: str) -> int:
    """Returns 0 if `name` is no alias of `role`, and otherwise a higher number for an earlier pattern."""
    key, patterns = normalise_column_name(name[:100]).replace("_", ""), _ALIASES[role]
    return next((len(patterns) - index for index, pattern in enumerate(patterns) if re.fullmatch(pattern, key)), 0)


def _find_index(header: Sequence[str], name: str) -> int | None:
    for convert in (str, normalise_column_name):
        if convert(name) and convert(name) in (names := list(map(convert, header))):
            return names.index(convert(name))
    return None


class _ColumnSelector:
    """Assigns the roles in turn. A column has at most one, so each step considers only the unassigned columns."""

    def __init__(self, table: Table, requested: Mapping[str, str]) -> None:
        self.indices: dict[str, int] = {}
        self._table, self._header, self._requested = table, table.header, requested
        self._requested_roles = {role for role, name in requested.items() if name != AUTO}
        for role in self._requested_roles:
            if (index := _find_index(table.header, requested[role])) is not None:
                self.indices[role] = index
            elif requested[role] or role in ("path", "label"):
                raise InputError(
                    f"config.data.columns.{role} is {requested[role]!r}, but the columns of {table.path} are: "
                    f"{self._list_names()}."
                )

    def select_role(self, role: str, is_valid: Callable[[int], bool] | None = None) -> None:
        """Assigns `role` to the column with its best alias, among those that pass `is_valid`, if there is one."""
        ranks = {index: _rank_name(self._header[index], role) for index in self._list_unassigned(role)}
        ranks = {index: rank for index, rank in ranks.items() if rank and (not is_valid or is_valid(index))}
        self._assign(role, [index for index, rank in ranks.items() if rank == max(ranks.values())])

    def select_path(self) -> None:
        """Selects by name among the columns of audio file names or, without any, among all."""
        audio_indices = [
            index for index in self._list_unassigned("path") if self._table.is_mostly(index, is_audio_name)
        ]
        # A name such as `file` or `id` is weaker evidence than the cells, except for `path` itself.
        self.select_role(
            "path",
            lambda i: not audio_indices or i in audio_indices or normalise_column_name(self._header[i]) == "path",
        )
        self._assign("path", audio_indices)
        self._require("path", "of audio files")

    def select_label(self) -> None:
        """Selects by name or, in a table without a header, the only other column."""
        self.select_role("label")
        if self._header[:2] == ["1", "2"] and len(unassigned := self._list_unassigned("label")) == 1:
            self._assign("label", unassigned)
        self._require("label", "of labels")

    def select_split(self) -> None:
        """Selects a column of split names or a boolean one, and rejects any other that looks like a split."""
        self.select_role("split", lambda i: normalise_column_name(self._header[i]) == "split" or self._has_splits(i))
        unassigned = self._list_unassigned("split")
        flags = [i for i in unassigned if get_flagged_split(self._header[i]) and self._has_booleans(i)]
        named = [i for i in unassigned if re.fullmatch(_SPLIT_NAMES_IF_VALID, normalise_column_name(self._header[i]))]
        self._assign("split", [index for index in named if self._has_splits(index)])
        # `is_valid` and `train` have other meanings.
        if len(flags) == 1 and not re.search("val|dev|^train$", self._header[flags[0]].lower().replace("eval", "")):
            self._assign("split", flags)
        if (index := lookalikes.find_split_lookalike(self._table, self._list_unassigned("split"))) is not None:
            raise self._create_lookalike_error(index, "a split", "split")

    def select_times(self) -> None:
        """Selects the columns of a time range, and rejects any other that looks like a time."""

        def is_time(index: int) -> bool:  # `from` and `to` can be text
            name = normalise_column_name(self._header[index])
            return name not in ("from", "to") or lookalikes.has_times(self._table, index)

        for role in ("start_s", "end_s"):
            self.select_role(role, is_time)
        if {"start_s", "end_s"} & (self._requested_roles - self.indices.keys()):
            return self._drop_recognised_times()
        if len(times := self.indices.keys() & {"start_s", "end_s"}) == 1:
            self._complete_time_range(times.pop())
        elif not times:
            self._check_for_ignored_times()
        elif not self._requested_roles & times:
            self.select_role("file_offset_s")
        for role in self.indices.keys() & {"start_s", "end_s"}:
            if _UNSUPPORTED_UNIT_PATTERN.fullmatch(normalise_column_name(name := self._header[self.indices[role]])):
                raise InputError(f"config.data.columns.{role} is {name!r}. Expected seconds or milliseconds.")
        return None

    def select_group(self, labelled: bool) -> None:
        """Selects `group` or, if `labelled`, an alias from which a validation split can be drawn."""

        def is_usable(index: int) -> bool:
            if (is_named := normalise_column_name(self._header[index]) == "group") or not labelled:
                return is_named
            # A speaker column cannot be held out if the speaker is the class, and says nothing if it is unique.
            groups = self._table.get_column(index)
            class_counts = Counter(label for label, _ in set(zip(self._get_labels(), groups, strict=True)))
            group_count = len(set(groups))
            return _MIN_RECOGNISED_GROUPS <= group_count < len(groups) and statistics.median(class_counts.values()) > 1

        self.select_role("group", is_usable)

    def _complete_time_range(self, role: str) -> None:
        """Handles a start without an end, or the reverse."""
        index, is_offset = self.indices[role], "offset" in self._header[self.indices[role]].lower()
        if role == "start_s" or (is_offset and role not in self._requested_roles):
            self.select_role("duration_s")
        if "duration_s" in self.indices:
            self.indices["start_s"] = self.indices.pop(role)  # beside a duration, an offset is the start
        elif is_recognised(self._header, self.indices, role, self._requested):
            raise self._create_lookalike_error(index, "a time", "start_s", "end_s")
        else:
            self._check_for_ignored_times()

    def _drop_recognised_times(self) -> None:
        """One empty time key is enough to ignore a pair such as `start` and `end`."""
        for role in ("start_s", "end_s"):
            if is_recognised(self._header, self.indices, role, self._requested):
                del self.indices[role]

    def _check_for_ignored_times(self) -> None:
        index = lookalikes.find_time_lookalike(self._table, self._list_unassigned(), self.indices["path"])
        if index is not None:
            raise self._create_lookalike_error(index, "a time", "start_s", "end_s")

    def _assign(self, role: str, candidates: list[int]) -> None:
        """Gives `role`, unless it is settled, to one of `candidates`, which must all lead to the same clips."""
        if not candidates or role in self.indices or role in self._requested_roles:
            return
        columns = {index: self._table.get_column(index) for index in candidates}
        if role == "path":  # such as `filename` and `filepath`
            index = max(columns, key=lambda i: len(columns[i][0]))
        elif role == "group":  # the coarsest
            index = min(columns, key=lambda i: len(set(columns[i])))
        else:  # class names rather than numbers
            index = min(columns, key=lambda i: self._table.is_mostly(i, str.isdecimal))
        if not all(other == index or _is_consistent(role, columns[index], columns[other]) for other in columns):
            key, names = "end_s" if role == "duration_s" else role, [self._header[index] for index in candidates]
            raise InputError(
                f"In {self._table.path}, the {role} column could be {' or '.join(map(repr, names))}, which disagree. "
                f"Choose one, as in {shlex.quote(f'--config.data.columns.{key}={self._header[index]}')}"
            )
        self.indices[role] = index

    def _require(self, role: str, description: str) -> None:
        if role not in self.indices:
            raise InputError(
                f"{self._table.path} has no column that is recognised as the {role} column. Set config.data.columns."
                f"{role} to the column {description}. Its columns are: {self._list_names()}."
            )

    def _create_lookalike_error(self, index: int, description: str, *roles: str) -> InputError:
        keys = " and ".join(f"config.data.columns.{role}" for role in roles)
        return InputError(
            f"In {self._table.path}, the column {self._header[index]!r} looks like {description}. To read it, set "
            f"{keys}. To ignore it, pass an empty value: --config.data.columns.{roles[0]}="
        )

    def _list_names(self) -> str:
        return ", ".join(filter(None, self._header))[:500]

    def _list_unassigned(self, role: str = "") -> list[int]:
        """Returns the columns that have no role, or [] if `role` is settled."""
        if role in self.indices or role in self._requested_roles:
            return []
        return [index for index in range(len(self._header)) if index not in self.indices.values()]

    def _get_labels(self) -> list[str]:
        return self._table.get_column(self.indices["label"])

    def _has_booleans(self, index: int) -> bool:
        return set(map(cells.parse_boolean, self._table.get_column(index))) == {False, True}

    def _has_splits(self, index: int) -> bool:
        return self._table.is_mostly(index, lambda cell: cell.lower() in SPLITS_BY_NAME)


def _is_consistent(role: str, selected: list[str], other: list[str]) -> bool:
    """Returns whether reading the column `selected` for `role` contradicts nothing in the column `other`."""
    pairs = set(zip(selected, other, strict=True))
    if role == "path":
        return all(PureWindowsPath(first).stem == PureWindowsPath(second).stem for first, second in pairs)
    if role == "group":  # every recording has one speaker
        return len(pairs) == len(set(other))
    return selected == other or (role == "label" and len(pairs) == len(set(selected)) == len(set(other)))
