"""Comparisons with the release's outputs."""

import hashlib
import math
from pathlib import Path


def assert_matches(actual, expected, tolerance, location="outputs"):
    """Compares nested dicts and lists. `actual` may have extra keys, since later code may add columns.

    Floats may differ by `tolerance`, absolute or relative, and a learning rate only relatively.
    Other values must be equal.
    """
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{location}: expected key {key!r}, got {list(actual)}"
            assert_matches(actual[key], value, tolerance, f"{location}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{location}: expected {len(expected)} items, got {len(actual)}"
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, tolerance, f"{location}[{index}]")
    elif isinstance(expected, float) and actual is not None:
        absolute_tolerance = 0 if "learning_rate" in location else tolerance
        is_close = math.isclose(actual, expected, rel_tol=tolerance, abs_tol=absolute_tolerance)
        assert is_close, f"{location}: expected {expected} within {tolerance}, got {actual}"
    else:
        assert actual == expected, f"{location}: expected {expected!r}, got {actual!r}"


def hash_files(directory, pattern="**/*"):
    """Returns the SHA-256 of each file under `directory` that matches `pattern`, by path."""
    return {
        path: hashlib.sha256(path.read_bytes()).digest() for path in Path(directory).glob(pattern) if path.is_file()
    }
