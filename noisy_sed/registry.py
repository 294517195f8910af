"""The table from names to implementations that every extension point uses."""

import pkgutil
import re
from collections.abc import Iterator, Mapping

from noisy_sed.errors import InputError

_NAME_PATTERN = re.compile(r"[a-z][a-z0-9_]*")


class Registry[Entry](Mapping[str, Entry]):
    """A mapping in order of registration. Looking up an unknown name raises an `InputError` that lists the names.

    Args:
      kind: The kind of component, such as "loss", for error messages.
      builtins: The built-in entries. A "module:attribute" string is imported on first use, so that listing the
        names imports nothing.
    """

    def __init__(self, kind: str, builtins: Mapping[str, Entry | str]) -> None:
        self._kind = kind
        self._entries = dict(builtins)
        self.builtin_names = tuple(builtins)

    def register(self, name: str, entry: Entry) -> None:
        """Adds `entry` as `name`. It replaces an earlier user entry, so a config file or notebook cell can rerun."""
        if not (isinstance(name, str) and _NAME_PATTERN.fullmatch(name)):
            raise InputError(f"Expected a {self._kind} name of lower-case letters, digits and '_', got {name!r}.")
        if name in self.builtin_names:
            raise InputError(f"Cannot register the {self._kind} {name!r}: a built-in {self._kind} has that name.")
        self._entries[name] = entry

    def __getitem__(self, name: str) -> Entry:
        if name not in self._entries:
            raise InputError(
                f"Unknown {self._kind} {name!r}: expected one of {', '.join(self)}. "
                f"If a config file registers this {self._kind}, pass that file as --config, or import it first."
            )
        entry = self._entries[name]
        return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
