"""Locks on a run directory: file locks locally, and leases in a bucket. A killed process never leaves it locked."""

import contextlib
import json
import random
import threading
import time
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock

from noisy_sed.errors import InputError
from noisy_sed.io import files

_LOCK_DIRECTORY_NAME = ".locks"
_SUMMARY_LEASE_DIRECTORY_NAME = ".summary_locks"
_SUMMARY_LOCK_NAME = "shared"
_HEARTBEAT_INTERVAL_S = 10.0
_MAX_MISSED_HEARTBEATS = 3


@contextlib.contextmanager
def lock_trials(run_directory: Path, names: Collection[str]) -> Iterator[None]:
    """Locks the trials `names` within the block, and creates `run_directory`.

    Raises:
      InputError: Another process has locked one of them.
    """
    with contextlib.ExitStack() as stack:
        if files.is_remote(run_directory):
            stack.enter_context(_lease_trials(run_directory, names))
        else:
            for name in names:
                try:
                    stack.enter_context(_create_file_lock(run_directory, f"{name}.lock").acquire(blocking=False))
                except filelock.Timeout:
                    raise _create_conflict_error(run_directory, [name]) from None
        yield


def lock_summaries(
    run_directory: Path, cancelled: threading.Event | None = None
) -> contextlib.AbstractContextManager[object]:
    """Returns a blocking lock on the files that all trials of `run_directory` write.

    In a bucket, where the wait can be long, setting `cancelled` ends it with an `InterruptedError`.
    """
    if files.is_remote(run_directory):
        return _lease_summaries(run_directory / _SUMMARY_LEASE_DIRECTORY_NAME, cancelled or threading.Event())
    return _create_file_lock(run_directory, _SUMMARY_LOCK_NAME)


def _create_file_lock(run_directory: Path, name: str) -> filelock.BaseFileLock:
    (run_directory / _LOCK_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(run_directory / _LOCK_DIRECTORY_NAME / name)


def _create_conflict_error(run_directory: Path, names: Collection[str]) -> InputError:
    return InputError(
        f"Another process is running {', '.join(sorted(names))} in {run_directory}. "
        "Wait for it to finish, or use another run directory."
    )


@contextlib.contextmanager
def _lease_trials(run_directory: Path, names: Collection[str]) -> Iterator[None]:
    directory = run_directory / _LOCK_DIRECTORY_NAME
    with _hold_lease(directory, names) as lease_path:
        if initial_leases := _find_conflicting_leases(directory, names, lease_path):
            time.sleep(_MAX_MISSED_HEARTBEATS * _HEARTBEAT_INTERVAL_S)
            for path, lease in _find_conflicting_leases(directory, names, lease_path).items():
                if initial_leases.get(path) != lease:
                    raise _create_conflict_error(run_directory, set(lease["names"]) & set(names))
                files.delete_file(path)  # it has expired
        yield


@contextlib.contextmanager
def _lease_summaries(directory: Path, cancelled: threading.Event) -> Iterator[None]:
    """Waits until its lease is the only one in `directory`. Processes that collide retry after a random delay."""
    names, first_seen_times = [_SUMMARY_LOCK_NAME], dict[tuple[str, float], float]()
    while True:
        leases = _find_conflicting_leases(directory, names)
        for path, lease in leases.items():
            first_seen_time = first_seen_times.setdefault((path.name, lease["renewed_at"]), time.monotonic())
            if time.monotonic() - first_seen_time > _MAX_MISSED_HEARTBEATS * _HEARTBEAT_INTERVAL_S:
                files.delete_file(path)  # it has expired
        if not leases:
            with _hold_lease(directory, names) as lease_path:
                if not _find_conflicting_leases(directory, names, lease_path):
                    yield
                    return
        # Not the global generator, which a config may seed identically on every host.
        if cancelled.wait(random.SystemRandom().uniform(0, 4 * files.BUCKET_WRITE_INTERVAL_S)):
            raise InterruptedError(f"The wait for the lock {directory} was cancelled.")


@contextlib.contextmanager
def _hold_lease(directory: Path, names: Collection[str]) -> Iterator[Path]:
    """Yields a lease file that it rewrites at every heartbeat. Other hosts watch it, so clocks need not agree."""
    lease_path, released = directory / uuid.uuid4().hex, threading.Event()

    def renew_lease() -> None:
        files.write_json(lease_path, {"names": list(names), "renewed_at": time.time()})

    def send_heartbeats() -> None:
        while not released.wait(_HEARTBEAT_INTERVAL_S):
            with contextlib.suppress(Exception):  # the client raises many types, and the next heartbeat may succeed
                renew_lease()

    renew_lease()
    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    try:
        yield lease_path
    finally:
        released.set()
        heartbeat_thread.join()
        time.sleep(files.BUCKET_WRITE_INTERVAL_S)  # so that the next holder can rewrite any object at once
        files.delete_file(lease_path)


def _find_conflicting_leases(directory: Path, names: Collection[str], own_path: Path | None = None) -> dict[Path, dict]:
    """Returns the leases in `directory`, other than `own_path`, that cover one of `names`."""
    leases = {}
    for path in {directory / file_name for file_name in files.list_directory(directory)} - {own_path}:
        with contextlib.suppress(FileNotFoundError):
            leases[path] = json.loads(path.read_bytes())
    return {path: lease for path, lease in leases.items() if set(lease["names"]) & set(names)}
