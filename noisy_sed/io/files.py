"""Local and `gs://` paths, file hashes, atomic writes and JSON."""

import contextlib
import hashlib
import importlib.util
import json
import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from noisy_sed.errors import InputError

BUCKET_WRITE_INTERVAL_S = 1.0  # Cloud Storage's limit on creating, replacing or deleting one object
_OPEN_FILE_DELAYS_S = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0)
_last_write_times: dict[str, float] = {}  # by bucket path


def expand_local_path(name: str | os.PathLike[str]) -> Path:
    """Returns `name` with a leading ~ expanded, which a shell does not do in `--flag=~/name`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111  Path.expanduser raises on a name such as ~draft.csv


def is_url(name: str) -> bool:
    """Returns whether `name` starts with a scheme and `://`. A single letter is a Windows drive."""
    return bool(re.match(r"[A-Za-z][\w+.-]+://", name))


def resolve_path(name: str | os.PathLike[str]) -> Path:
    """Returns a local path or, for `gs://`, an `etils.epath.Path`, which has the `Path` methods that runs need."""
    if not is_url(text := os.fspath(name)):
        return expand_local_path(text)
    if not text.startswith("gs://"):
        raise InputError(f"{text} is neither a local path nor a gs:// URL.")
    if not importlib.util.find_spec("gcsfs"):
        raise InputError(f"{text} needs an extra: pip install 'noisy_sed[gcs]'")
    os.environ.setdefault("EPATH_USE_TF", "0")  # TensorFlow's client raises different exception types
    import fsspec
    from etils import epath

    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False  # other hosts write there too
    return cast(Path, epath.Path(text))


def is_remote(path: Path) -> bool:
    """Returns whether `path` is in a bucket."""
    return str(path).startswith("gs://")


def list_directory(directory: Path) -> list[str]:
    """Returns the sorted names in `directory`, without hidden files. Returns [] if it does not exist."""
    try:
        paths = (path for path in directory.iterdir() if path != directory)  # a bucket lists its directory marker
        return sorted(path.name for path in paths if not path.name.startswith("."))
    except FileNotFoundError, NotADirectoryError:
        return []


def check_regular_file(path: Path) -> None:
    """Raises an `InputError` unless `path` is a regular file. Call it before opening, which would block on a pipe."""
    if not path.is_file():
        raise InputError(f"{path}: {'it is not a regular file' if path.exists() else 'there is no such file'}.")


def hash_file(path: Path) -> str:
    """Returns the first 32 hexadecimal digits of the SHA-256 of `path`. Raises an `InputError` if it is unreadable."""
    try:
        check_regular_file(path)
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a local, temporary path that replaces `path` when the block ends without an error."""
    if is_remote(path):
        with tempfile.TemporaryDirectory() as directory:
            yield (temporary_path := Path(directory, path.name))
            with _limit_write_rate(path):
                path.write_bytes(temporary_path.read_bytes())  # uploading an object is atomic
        return
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())  # otherwise a power failure can persist the rename without the content
        _retry_while_open(lambda: temporary_path.replace(path))
    except OSError as error:
        raise OSError(f"{path} cannot be written: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def delete_file(path: Path) -> None:
    """Deletes `path` if it exists."""
    with contextlib.suppress(FileNotFoundError), _limit_write_rate(path):
        _retry_while_open(path.unlink)


@contextlib.contextmanager
def _limit_write_rate(path: Path) -> Iterator[None]:
    """Delays the block if this process has just changed the bucket object `path`. `locks` excludes other writers."""
    if not is_remote(path):
        yield
        return
    if (last_write_time := _last_write_times.get(str(path))) is not None:
        time.sleep(max(0, last_write_time + BUCKET_WRITE_INTERVAL_S - time.monotonic()))
    yield
    _last_write_times[str(path)] = time.monotonic()


def _retry_while_open(operation: Callable[[], object]) -> None:
    """Retries `operation`, since Windows cannot replace or delete a file while a reader has it open."""
    for delay_s in _OPEN_FILE_DELAYS_S:
        with contextlib.suppress(PermissionError):
            operation()
            return
        time.sleep(delay_s)
    operation()


def write_bytes(path: Path, content: bytes) -> None:
    """Writes `content` to `path` atomically, creating its parent directories."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Writes `text` to `path` atomically, as UTF-8."""
    # Surrogates represent the bytes of file names that are not UTF-8, which must be preserved.
    write_bytes(path, text.encode(errors="surrogateescape"))


def write_json(path: Path, value: object) -> None:
    """Writes `value` to `path` atomically, as indented JSON. NaN and infinity raise a `ValueError`."""
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    """Returns the JSON value in `path`. Invalid JSON, or indexing a missing key later, raises an `InputError`."""

    class JsonObject(dict):
        def __missing__(self, key: str) -> None:
            raise InputError(f"{path} is corrupt: the key {key!r} is missing.")

    try:
        return json.loads(path.read_bytes(), object_hook=JsonObject)
    except ValueError as error:
        raise InputError(f"{path} is corrupt: {error}") from error


def encode_json_lines(rows: Iterable[object]) -> str:
    """Returns `rows` as JSON Lines."""
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows)


def read_json_lines(path: Path) -> list[Any]:
    """Returns the rows of the JSON Lines file `path`, or [] if it does not exist."""
    try:
        return json.loads(b"[" + b",".join(path.read_bytes().splitlines()) + b"]")
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise InputError(f"{path} is corrupt: {error}") from error
