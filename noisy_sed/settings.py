"""Config keys as data: each has a default, a description and the values that it allows."""

import dataclasses
import difflib
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from absl import flags
from ml_collections import ConfigDict

from noisy_sed.errors import InputError, format_item_list

AUTO = "auto"

_PARSERS: dict[type, flags.ArgumentParser] = {
    bool: flags.BooleanParser(),
    int: flags.IntegerParser(),
    float: flags.FloatParser(),
    str: flags.ArgumentParser(),
}
_TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}


@dataclasses.dataclass(frozen=True)
class Setting:
    """One config key. For a tuple, the bounds and choices apply to each item.

    Attributes:
      default: The default value. Its type parses the command-line flag.
      description: One line for the documentation.
      choices: The allowed strings, such as a registry. Empty allows any.
      at_least, above, at_most, below: Bounds on a number.
      value_type: Required if `default` is None, "auto" or an empty tuple.
      allows_auto: Whether "auto" is valid too, which training resolves from the data. For built-in keys only.
    """

    default: Any
    description: str = ""
    choices: Collection[str] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    value_type: type | None = None
    allows_auto: bool = False

    @property
    def is_tuple(self) -> bool:
        return isinstance(self.default, tuple)

    @property
    def item_type(self) -> type:
        return self.value_type or type(self.default[0] if self.is_tuple else self.default)

    def describe_values(self) -> str:
        """Returns the allowed values as text, such as "a number above 0"."""
        bounds = {"at least": self.at_least, "above": self.above, "at most": self.at_most, "below": self.below}
        bound_text = " and ".join(f"{word} {bound:.10g}" for word, bound in bounds.items() if bound is not None)
        text = f"one of {', '.join(self.choices)}" if self.choices else f"{_TYPE_NAMES[self.item_type]} {bound_text}"
        return "a tuple, each item " * self.is_tuple + text.strip() + f", or {AUTO}" * self.allows_auto

    def is_valid(self, value: Any) -> bool:
        """Returns whether `value` has the right type and is within the bounds or choices."""
        if self.allows_auto and isinstance(value, str):
            return value == AUTO
        if self.is_tuple:
            return isinstance(value, tuple | list) and all(map(self._is_valid_item, value))
        return self._is_valid_item(value) or (value is None and self.default is None)

    def _is_valid_item(self, value: Any) -> bool:
        if self.item_type in (str, bool):
            return isinstance(value, self.item_type) and (not self.choices or value in self.choices)
        return (
            isinstance(value, int | float)
            and (self.item_type is float or isinstance(value, int))
            and not isinstance(value, bool)
            and math.isfinite(value)
            and (self.at_least is None or value >= self.at_least)
            and (self.above is None or value > self.above)
            and (self.at_most is None or value <= self.at_most)
            and (self.below is None or value < self.below)
        )

    def parse_value(self, text: str) -> Any:
        """Returns the value of the command-line `text`. A tuple is written `a,b` or `(a, b)`."""
        parser = _PARSERS[self.item_type]
        if self.allows_auto and text == AUTO:
            return AUTO
        if self.is_tuple:
            has_brackets = text[:1] + text[-1:] in ("()", "[]")
            items = flags.ListParser().parse(text[1:-1] if has_brackets else text)
            return tuple(parser.parse(item.strip("'\"")) for item in items if item)
        return None if self.default is None and text.lower() == "none" else parser.parse(text)


@dataclasses.dataclass(frozen=True)
class Schema:
    """The config keys of one command.

    Attributes:
      command: "train" or "openset". A config stores it as `config.job`.
      settings: The settings by dotted key.
    """

    command: str
    settings: Mapping[str, Setting]

    @property
    def defaults(self) -> dict[str, Any]:
        """The default values by dotted key."""
        return {key: setting.default for key, setting in self.settings.items()}

    def create_config(self, values: Mapping[str, Any] | None = None) -> ConfigDict:
        """Returns a locked config of the defaults, updated with `values` by dotted key. Lists become tuples."""
        config = ConfigDict({"job": self.command}, type_safe=False)
        _insert_values(config, {**self.defaults, **(values or {})})
        return config.lock()

    def add_missing_keys(self, config: ConfigDict) -> None:
        """Gives `config` the default of every key that was registered after its creation."""
        self._check_command(config)
        existing_keys = dict(flatten_config(config.to_dict()))
        with config.unlocked():
            _insert_values(config, {key: value for key, value in self.defaults.items() if key not in existing_keys})

    def apply_override(self, config: ConfigDict, key: str, text: str) -> None:
        """Applies the flag `--config.KEY=TEXT` to `config`."""
        self._check_command(config)
        setting = self._get_setting(key)
        try:
            value = setting.parse_value(text)
        except ValueError, flags.Error:
            raise InputError(self._describe_invalid_value(key, text)) from None
        self.set_value(config, key, value)

    def set_value(self, config: ConfigDict, key: str, value: Any) -> None:
        """Sets the dotted `key` of `config` to `value`. Raises an `InputError` for an unknown key."""
        self._get_setting(key)
        config.update_from_flattened_dict({key: value})

    def validate_config(self, config: ConfigDict) -> None:
        """Raises one `InputError` that lists every unknown, missing or invalid key of `config`."""
        self._check_command(config)
        values = dict(flatten_config(config.to_dict()))
        del values["job"]
        errors = [self._describe_unknown_key(key) for key in values if key not in self.settings]
        for key, setting in self.settings.items():
            if key not in values:
                errors.append(f"config.{key} is missing.")
            elif not setting.is_valid(values[key]):
                errors.append(self._describe_invalid_value(key, values[key]))
        if errors:
            raise InputError(errors[0] if len(errors) == 1 else "Invalid settings:" + format_item_list(errors))

    def _get_setting(self, key: str) -> Setting:
        if key not in self.settings:
            raise InputError(self._describe_unknown_key(str(key)))
        return self.settings[key]

    def _check_command(self, config: ConfigDict) -> None:
        if "job" not in config:
            raise InputError(f"The config must be created by noisy_sed.config.{self.command}_defaults().")
        if config.job != self.command:
            raise InputError(f"This config is for the {config.job} command: run `noisy-sed {config.job} ...`.")

    def _describe_unknown_key(self, key: str) -> str:
        same_name_keys = [known for known in self.settings if known.endswith("." + key.rpartition(".")[2])]
        similar_keys = difflib.get_close_matches(key, self.settings, n=1, cutoff=0.85)
        suggestions = similar_keys or same_name_keys or difflib.get_close_matches(key, self.settings, n=1, cutoff=0.5)
        hint = f" Did you mean {' or '.join(f'config.{name}' for name in suggestions)}?" if suggestions else ""
        return f"config.{key} is not a key.{hint}"

    def _describe_invalid_value(self, key: str, value: Any) -> str:
        return f"config.{key} is {value!r}, but it must be {self.settings[key].describe_values()}."


def _insert_values(config: ConfigDict, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        *sections, name = key.split(".")
        node = config
        for section in sections:
            if section not in node:
                node[section] = ConfigDict(type_safe=False)
            node = node[section]
        node[name] = tuple(value) if isinstance(value, list) else value


def flatten_config(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf of the nested mappings `tree`, with `prefix` and its dotted key."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_config(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
