"""Expands a config and the rows of its `sweep()` into trials."""

import copy
import dataclasses
import ntpath
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from noisy_sed.config.train import create_schema, validate_config
from noisy_sed.errors import InputError, format_item_list

DEFAULT_TRIAL_NAME = "main"
Sweep = Iterable[Mapping[str, Any]]

_DATASET_KEYS = ("data", "noise", "features", "frontend", "patches")
_COMPILATION_KEYS = (
    "model.name",
    "model.precision",
    "model.init_scale",
    "crops.per_clip",
    "train.batch_size",
    "train.seeds_per_device",
)
# A trial name is used as a directory name, a table cell and a command-line argument.
_NAME_PATTERN = re.compile(r"(?!\d+$)\w[\w.,=+-]{0,199}(?<!\.)", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Trial:
    """One config of a sweep."""

    name: str
    config: ConfigDict
    changes: dict[str, Any]  # from the sweep's base config
    paper: tuple[float, float] | None = None  # the published accuracy on FSDnoisy18k, and its 95% half-width
    fixed_keys: Collection[str] = ()  # set on the command line
    fitted: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the values that replaced "auto" in `config`


def expand_sweep(config: ConfigDict, sweep: Sweep | None, fixed_keys: Collection[str] = ()) -> list[Trial]:
    """Returns the validated trials.

    Args:
      config: The base config.
      sweep: Each trial's changes by dotted key, with an optional "name" and "paper". None gives one trial.
      fixed_keys: Keys that keep the value of `config` in every trial. Rows that become equal are merged.
    """
    if not isinstance(config, ConfigDict):
        raise InputError(f"Expected config to be a ConfigDict from train_defaults(), got {type(config).__name__}.")
    create_schema().add_missing_keys(config := copy.deepcopy(config))
    validate_config(config)
    trials: dict[str, Trial] = {}
    for row_index, row in enumerate([{}] if sweep is None else sweep):
        try:
            trial = _create_trial(config, row, fixed_keys)
        except InputError as error:
            raise InputError(f"Row {row_index} of the sweep: {error}") from error
        trials.setdefault(f"{trial.name} {trial.changes}", trial)
    if not trials:
        raise InputError("sweep() yields no trials.")
    name_counts = Counter(trial.name.lower() for trial in trials.values())
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise InputError(f'These trials of the sweep each need a unique "name":{format_item_list(duplicates)}')
    return list(trials.values())


def select_trials(trials: Sequence[Trial], name_or_index: str | int | None) -> list[Trial]:
    """Returns the one of `trials` that has `name_or_index`, or all if it is None."""
    if name_or_index is None:
        return list(trials)
    if selected := [trial for index, trial in enumerate(trials) if str(name_or_index) in (trial.name, str(index))]:
        return selected
    lines = (f"{index}  {trial.name}" for index, trial in enumerate(trials))
    raise InputError(f"There is no trial {name_or_index!r} among these {len(trials)}:{format_item_list(lines)}")


def group_by_dataset(trials: Iterable[Trial]) -> list[list[Trial]]:
    """Partitions `trials` into groups that have the same clips and features."""
    return _group_by_keys(trials, _DATASET_KEYS)


def find_first_config(trials: Iterable[Trial], trial: Trial) -> ConfigDict:
    """Returns the config of the first of `trials` that has the clips of `trial`, whatever its features."""
    return next(other.config for other in trials if other.config.data == trial.config.data)


def group_by_compilation(trials: Iterable[Trial]) -> list[list[Trial]]:
    """Partitions `trials`, which have one data set, into groups that can use one compiled step."""
    return _group_by_keys(trials, _COMPILATION_KEYS)


def _group_by_keys(trials: Iterable[Trial], keys: Sequence[str]) -> list[list[Trial]]:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(repr([trial.config[key] for key in keys]), []).append(trial)
    return list(groups.values())


def _create_trial(base_config: ConfigDict, row: Mapping[str, Any], fixed_keys: Collection[str]) -> Trial:
    if not isinstance(row, Mapping):
        raise InputError(f'it must be a dict such as {{"loss.q": 0.5}}, got {row!r}.')
    changes = {key: _convert_value(value) for key, value in row.items() if key not in ("name", "paper", *fixed_keys)}
    config, schema = copy.deepcopy(base_config), create_schema()
    for key, value in changes.items():
        schema.set_value(config, key, value)
    validate_config(config)
    description = ",".join(f"{key}={value}" for key, value in changes.items())
    name = row.get("name", re.sub(r"[^\w.,=+-]+", "_", description, flags=re.ASCII) or DEFAULT_TRIAL_NAME)
    if not (isinstance(name, str) and _NAME_PATTERN.fullmatch(name)):
        raise InputError(f'{name!r} cannot name a trial. Give a "name" of up to 200 letters, digits and _.,=+-')
    if sys.platform == "win32" and ntpath.isreserved(name):
        raise InputError(
            f'{name!r} cannot name a trial, because Windows reserves it for a device. Give another "name".'
        )
    paper = row.get("paper")
    if paper is not None and not (np.shape(paper) == (2,) and np.asarray(paper).dtype.kind in "if"):
        raise InputError(f'"paper" must be an accuracy and its interval, such as (66.5, 0.6), got {paper!r}.')
    return Trial(name, config, changes, None if row.keys() & set(fixed_keys) else _convert_value(paper), fixed_keys)


def _convert_value(value: Any) -> Any:
    """Converts NumPy values and ranges, which grids often contain, to Python scalars and tuples."""
    if isinstance(value, np.generic):
        return value.item()
    return tuple(map(_convert_value, value)) if isinstance(value, list | tuple | range | np.ndarray) else value
