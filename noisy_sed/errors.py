"""Errors that the user can act on. The command prints them without a traceback."""

from collections.abc import Iterable

_MAX_LISTED_ITEMS = 20


class NoisySedError(Exception):
    """Base class of every error that has a message for the user."""


class InputError(NoisySedError, ValueError):
    """A setting or a file is invalid. The message names the key or file, and the cause."""


class SeedError(NoisySedError):
    """A seed cannot continue, for example because its loss is NaN. Other seeds are not affected."""


class Interrupted(KeyboardInterrupt):
    """The signal `signal_number` stopped training, and all progress is saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("progress is saved, and the same call resumes training")
        self.signal_number = signal_number


def format_item_list(items: Iterable[object], max_count: int = _MAX_LISTED_ITEMS) -> str:
    """Returns up to `max_count` of `items` as indented lines, to append to a message."""
    lines = [f"\n  {item}" for item in items]
    omitted_count = len(lines) - max_count
    return "".join(lines[:max_count]) + (f"\n  ... and {omitted_count} more" if omitted_count > 0 else "")
