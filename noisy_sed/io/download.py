"""A resumable, verified HTTP download. The TFDS downloader can neither resume nor verify an MD5 checksum."""

import hashlib
import importlib.metadata
import logging
import time
from collections.abc import Mapping
from pathlib import Path

import requests
import urllib3
from filelock import FileLock
from tqdm import tqdm

from noisy_sed.errors import InputError

logger = logging.getLogger(__name__)

# Zenodo asks clients to identify themselves, and has blocked the default User-Agent of requests.
HEADERS = {"User-Agent": f"noisy_sed/{importlib.metadata.version('noisy_sed')}"}
READ_TIMEOUT_S = 60.0
_MAX_RETRY_AFTER_S = 900
_INITIAL_BACKOFF_S = 2.0
_MAX_RETRIES = 5  # consecutive requests that make no progress
_RETRYABLE_STATUSES = (408, 429)  # and every 5xx
_CHUNK_BYTES = 2**16


def download_file(url: str, path: Path, expected_md5: str, size_bytes: int) -> Path:
    """Downloads `url` unless `path` exists, resuming an interrupted download.

    Args:
      url: An HTTP or HTTPS URL.
      path: The destination, which is created only after the content is verified.
      expected_md5: The checksum of the content, in hexadecimal.
      size_bytes: The size of the content.

    Returns:
      `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _download_with_retries(url, partial_path := path.with_suffix(".part"), size_bytes)
            with partial_path.open("rb") as file:
                actual_md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
            if actual_md5 != expected_md5:
                partial_path.unlink()
                raise InputError(
                    f"The download of {url} is corrupt: expected MD5 {expected_md5}, got {actual_md5}. "
                    "Run again to restart the download."
                )
            partial_path.replace(path)
    return path


def get_retry_delay(name: str, headers: Mapping[str, str]) -> float:
    """Returns the seconds that `Retry-After` in the response `headers` requests, or 0 if it is absent or invalid.

    Raises:
      InputError: The delay is too long to wait for. The message names the download `name`.
    """
    try:
        delay_s = urllib3.Retry().parse_retry_after(value := headers.get("Retry-After", "0"))
    except urllib3.exceptions.InvalidHeader:
        return 0
    if delay_s > _MAX_RETRY_AFTER_S:
        raise InputError(
            f"{name} could not be downloaded: the server sent Retry-After: {value}, which exceeds the maximum wait of "
            f"{_MAX_RETRY_AFTER_S} s. Run again after that time."
        )
    if delay_s:
        logger.info(f"{name}: waiting {delay_s:.0f} s, as the server requests.")
    return delay_s


def _download_with_retries(url: str, partial_path: Path, size_bytes: int) -> None:
    """Retries after a backoff or `Retry-After`. A request that makes progress resets the retry count."""
    partial_path.touch()
    retry_count, max_offset = 0, partial_path.stat().st_size
    while partial_path.stat().st_size < size_bytes:
        try:
            return _download_remainder(url, partial_path, size_bytes)
        except requests.RequestException as error:
            offset, status = partial_path.stat().st_size, getattr(error.response, "status_code", 500)
            retry_count = 0 if offset > max_offset else retry_count + 1
            max_offset = max(max_offset, offset)
            if retry_count == _MAX_RETRIES or (status < 500 and status not in _RETRYABLE_STATUSES):
                raise InputError(f"{url} could not be downloaded: {error}. Run again to resume.") from error
            requested_delay_s = get_retry_delay(url, getattr(error.response, "headers", {}))
            time.sleep(max(requested_delay_s, _INITIAL_BACKOFF_S * 2**retry_count))


def _download_remainder(url: str, partial_path: Path, size_bytes: int) -> None:
    def delay_redirect(response: requests.Response, **_: object) -> None:
        if response.is_redirect:
            time.sleep(get_retry_delay(url, response.headers))

    offset = partial_path.stat().st_size
    headers = HEADERS | {"Range": f"bytes={offset}-", "Accept-Encoding": "identity"}
    hooks = {"response": delay_redirect}
    with requests.get(url, headers=headers, hooks=hooks, stream=True, timeout=READ_TIMEOUT_S) as response:
        response.raise_for_status()
        is_resumed = response.status_code == requests.codes.partial_content
        with (
            partial_path.open("ab" if is_resumed else "wb") as file,
            tqdm(
                desc=partial_path.stem, total=size_bytes, initial=offset * is_resumed, unit="B", unit_scale=True
            ) as progress_bar,
        ):
            for chunk in response.iter_content(_CHUNK_BYTES):
                progress_bar.update(file.write(chunk))
                if file.tell() > size_bytes:  # an unbounded response must not fill the disk
                    break
