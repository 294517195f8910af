"""Checkpoints and bit-exact resumption after signals, corruption and write errors, locally and in a bucket."""

import collections
import errno
import itertools
import json
import logging
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import fsspec
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem
from numpy.testing import assert_array_equal

import noisy_sed
from noisy_sed.errors import InputError, Interrupted, SeedError
from noisy_sed.execution.dispatch import DispatchConfig
from noisy_sed.io import files, locks
from noisy_sed.runs import checkpoints
from noisy_sed.runs.directory import SeedDirectory
from noisy_sed.training import writers
from noisy_sed.training.trainer import Trainer
from tests.training.helpers import read_metric

SETTINGS = {
    "loss.name": "lq",
    "mixup.alpha": 0.3,
    "mixup.warmup_epochs": 1,
    "discard.threshold": "percentile",
    "discard.start_epoch": 2,
    "prune.threshold": "percentile",
    "prune.percentile": 80.0,
    "prune.start_epoch": 2,
    "train.max_epochs": 4,
}
SEED_PATH = "trials/main/seed_0"


@pytest.fixture(scope="module", autouse=True)
def two_steps_per_call():
    """Splits an epoch into three device calls, so that training can stop within one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DispatchConfig, "compute_steps_per_call", lambda *_: 2)
        yield


@pytest.fixture(scope="module")
def reference_directory(tmp_path_factory, tiny_config, two_steps_per_call):
    """An uninterrupted run of `SETTINGS`."""
    noisy_sed.train(tiny_config(SETTINGS), run_directory := tmp_path_factory.mktemp("reference"))
    return run_directory


@pytest.fixture
def mock_clock(monkeypatch):
    """The clock of the bucket's rate limit and leases. It advances only by sleeping, which takes no time."""
    delays_s = []
    clock = SimpleNamespace(sleep=delays_s.append, monotonic=lambda: sum(delays_s), time=time.time)
    for module in (files, locks):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(files, "_last_write_times", {})
    monkeypatch.setattr(locks.random.SystemRandom, "uniform", lambda rng, *_: 0.01 * rng.random())
    return clock


@pytest.fixture
def mock_bucket(monkeypatch, mock_clock):
    """An in-memory Cloud Storage, without append or rename. No object may change twice within a second."""
    write_times = collections.defaultdict(list)

    class BucketFileSystem(MemoryFileSystem):
        store, pseudo_dirs, cachable = {}, [""], False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("gs://"))

        def _open(self, path, mode="rb", **options):
            assert mode in ("rb", "wb")
            if mode == "wb":
                write_times[self._strip_protocol(path)].append(mock_clock.monotonic())
            return super()._open(path, mode, **options)

        def rm_file(self, path):
            super().rm_file(path)
            write_times[self._strip_protocol(path)].append(mock_clock.monotonic())

        def mv(self, *_, **__):
            raise AssertionError("A bucket does not support rename.")

    file_system, find_spec = BucketFileSystem(), files.importlib.util.find_spec
    monkeypatch.setattr(backend._FileSystemSpecBackend, "_get_filesystem", lambda *_: file_system)
    monkeypatch.setattr(fsspec.config, "conf", {})
    monkeypatch.setattr(files.importlib.util, "find_spec", lambda name: name == "gcsfs" or find_spec(name))
    monkeypatch.setenv("EPATH_USE_TF", "0")
    file_system.write_times = write_times
    yield file_system
    assert not [path for path, times in write_times.items() if any(b - a < 1 for a, b in itertools.pairwise(times))]


def assert_same_state_and_metrics(expected_directory, actual_directory):
    expected_run, actual_run = noisy_sed.load(expected_directory), noisy_sed.load(actual_directory)
    expected, actual = (run.stored_trial.read_checkpoint() for run in (expected_run, actual_run))
    for field in ("train_state", "best_variables", "clip_statistics", "method_states"):
        jax.tree.map(assert_array_equal, getattr(actual, field), getattr(expected, field))
    columns = ["epoch", "train_loss", "validation_accuracy", "discarded_patches", "pruned_clips"]
    assert read_metric(actual_run.path, *columns) == expected_run.history[columns].to_numpy().tolist()


@pytest.mark.parametrize(("signal_number", "epoch"), [(signal.SIGTERM, 2), (signal.SIGINT, 1)])
def test_signal_saves_mid_epoch_checkpoint_and_resume_is_bit_exact(
    reference_directory, tiny_config, tmp_path, monkeypatch, signal_number, epoch
):
    record_steps, previous_handler = Trainer._record_steps, signal.getsignal(signal_number)

    def send_signal_and_record_steps(trainer, seed, *arguments):
        if seed.position == (epoch, 0):
            os.kill(os.getpid(), signal_number)
        record_steps(trainer, seed, *arguments)

    with monkeypatch.context() as patch, pytest.raises(Interrupted) as raised:
        patch.setattr(Trainer, "_record_steps", send_signal_and_record_steps)
        noisy_sed.train(tiny_config(SETTINGS), tmp_path)
    assert (raised.value.signal_number, signal.getsignal(signal_number)) == (signal_number, previous_handler)
    assert checkpoints.list_positions(SeedDirectory(tmp_path / SEED_PATH, 0)) == [(epoch, 4), (epoch, 0)]
    noisy_sed.train(tiny_config(SETTINGS), tmp_path)
    assert_same_state_and_metrics(reference_directory, tmp_path)


def test_every_seconds_saves_mid_epoch_and_metrics_are_written_after_their_checkpoint(
    reference_directory, tiny_config, tmp_path, monkeypatch
):
    write_checkpoint, positions_and_row_counts = checkpoints.write_checkpoint, []

    def record_write(directory, position, encoded):
        positions_and_row_counts.append((position, len(files.read_json_lines(directory.metrics_path))))
        write_checkpoint(directory, position, encoded)

    monkeypatch.setattr(checkpoints, "write_checkpoint", record_write)
    noisy_sed.train(tiny_config(SETTINGS | {"checkpoint.every_seconds": 1e-6}), tmp_path)
    assert positions_and_row_counts[:4] == [((0, 2), 0), ((0, 4), 0), ((1, 0), 0), ((1, 2), 1)]
    assert_same_state_and_metrics(reference_directory, tmp_path)


@pytest.mark.parametrize("fault", ["bit_flip", "empty_file", "missing_file", "both_checkpoints", "outputs_bit_flip"])
def test_corrupt_file_is_reported_and_recomputed_without_changing_metrics(
    reference_directory, tiny_config, tmp_path, caplog, fault
):
    run_directory = shutil.copytree(reference_directory, tmp_path / "run")
    path = run_directory / SEED_PATH / ("outputs.npz" if fault == "outputs_bit_flip" else "checkpoints/epoch_4.msgpack")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content if fault.endswith("bit_flip") else b"")
    if fault == "missing_file":
        path.unlink()
    if fault == "both_checkpoints":
        path.with_stem("epoch_3").write_text("invalid")
    with pytest.raises(InputError, match=path.name):
        noisy_sed.load(run_directory).parameters(), noisy_sed.load(run_directory).embeddings()
    noisy_sed.train(tiny_config(SETTINGS), run_directory)
    assert any(level == logging.WARNING and " is corrupt" in message for _, level, message in caplog.record_tuples)
    assert (run_directory / "metrics.jsonl").read_text() == (reference_directory / "metrics.jsonl").read_text()
    assert_same_state_and_metrics(reference_directory, run_directory)


def test_finished_seed_without_checkpoints_keeps_results_and_is_not_retrained(
    reference_directory, tiny_config, tmp_path
):
    ignored_names = shutil.ignore_patterns("checkpoints", "orbax")
    run_directory = shutil.copytree(reference_directory, tmp_path / "run", ignore=ignored_names)
    assert noisy_sed.train(tiny_config(SETTINGS), run_directory) == noisy_sed.load(reference_directory).results_json
    assert not (run_directory / SEED_PATH / "checkpoints").exists()


def test_disk_full_error_reports_path_and_preserves_checkpoints(
    reference_directory, tiny_config, tmp_path, monkeypatch
):
    fsync, checkpoint_directory = os.fsync, tmp_path / SEED_PATH / "checkpoints"

    def fail_large_writes_after_epoch_2(descriptor):
        if (checkpoint_directory / "epoch_2.msgpack").exists() and os.fstat(descriptor).st_size > 10**5:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"epoch_\d\.msgpack cannot be written: No space"):
        patch.setattr(os, "fsync", fail_large_writes_after_epoch_2)
        noisy_sed.train(tiny_config(SETTINGS), tmp_path)
    assert sorted(path.name for path in checkpoint_directory.iterdir()) == ["epoch_1.msgpack", "epoch_2.msgpack"]
    assert len(noisy_sed.load(tmp_path).history) == 2
    noisy_sed.train(tiny_config(SETTINGS), tmp_path)
    assert_same_state_and_metrics(reference_directory, tmp_path)


def test_diverged_seed_does_not_affect_other_slots_and_is_retried_on_resume(tiny_config, tmp_path, monkeypatch):
    create_seed = Trainer.create_seed

    def create_seed_with_nan_weights(trainer, spec):
        seed, slot_state = create_seed(trainer, spec)
        if spec.seed == 1:
            nan_state = jax.tree.map(lambda values: values * jnp.nan if values.ndim else values, slot_state.train_state)
            slot_state = slot_state._replace(train_state=nan_state)
        return seed, slot_state

    config = tiny_config({"seeds": (0, 1, 2), "train.seeds_per_device": 2})
    with monkeypatch.context() as patch, pytest.raises(SeedError, match="main, seed 1: Training diverged"):
        patch.setattr(Trainer, "create_seed", create_seed_with_nan_weights)
        noisy_sed.train(config, tmp_path)
    (trial,) = json.loads((tmp_path / "results.json").read_text())["trials"]
    assert (trial["seeds"], trial["failed_seeds"], trial["accuracy"]["mean"]) == ([0, 2], [1], 100)
    assert noisy_sed.load(tmp_path).history.seed.tolist() == [0, 0, 0, 2, 2, 2]
    (trial,) = noisy_sed.train(config, tmp_path)["trials"]
    assert (trial["seeds"], trial["failed_seeds"]) == ([0, 1, 2], [])


def test_orbax_export_contains_final_variables_and_standardisation(reference_directory):
    restored = ocp.StandardCheckpointer().restore(reference_directory / SEED_PATH / "orbax")
    run = noisy_sed.load(reference_directory)
    expected = run.parameters() | {"standardisation": run.stored_trial.read_checkpoint().standardisation}
    jax.tree.map(assert_array_equal, restored, expected)


def test_run_in_bucket_resumes_and_equals_local_run(
    reference_directory, mock_bucket, tiny_config, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    # Every epoch appears long enough to be saved.
    monkeypatch.setattr(writers, "time", SimpleNamespace(monotonic=itertools.count(time.monotonic(), 5).__next__))
    noisy_sed.train(tiny_config(SETTINGS), "gs://bucket/run")
    assert len(mock_bucket.write_times[f"/bucket/run/{SEED_PATH}/metrics.jsonl"]) == 4
    for name in ("outputs.npz", "checkpoints/epoch_4.msgpack"):
        mock_bucket.rm(f"gs://bucket/run/{SEED_PATH}/{name}")
    noisy_sed.train(tiny_config(SETTINGS), "gs://bucket/run")
    assert_same_state_and_metrics(reference_directory, "gs://bucket/run")
    assert mock_bucket.cat("gs://bucket/run/results.json") == (reference_directory / "results.json").read_bytes()
    assert mock_bucket.exists(f"gs://bucket/run/{SEED_PATH}/orbax/manifest.ocdbt")
    assert not list(tmp_path.iterdir())


def test_short_epochs_in_bucket_are_saved_together(reference_directory, mock_bucket, tiny_config, monkeypatch):
    monkeypatch.setattr(writers, "time", SimpleNamespace(monotonic=itertools.repeat(time.monotonic()).__next__))
    noisy_sed.train(tiny_config(SETTINGS), "gs://bucket/run")
    assert len(mock_bucket.write_times[f"/bucket/run/{SEED_PATH}/metrics.jsonl"]) == 1
    assert_same_state_and_metrics(reference_directory, "gs://bucket/run")


def test_processes_take_turns_to_rewrite_bucket_summaries(mock_bucket, monkeypatch):
    monkeypatch.setattr(locks, "_HEARTBEAT_INTERVAL_S", 1e6)  # each thread's sleep advances the clock for all
    run_directory, barrier = files.resolve_path("gs://bucket/run"), threading.Barrier(4)

    def append_row(host_index):
        barrier.wait()
        with locks.lock_summaries(run_directory):
            rows = files.read_json_lines(path := run_directory / "metrics.jsonl")
            files._last_write_times.pop(str(path), None)  # another process would not know the time of the last write
            time.sleep(0.01)  # lets the other threads run
            files.write_text(path, files.encode_json_lines([*rows, host_index]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append_row, range(4)))
    assert sorted(files.read_json_lines(run_directory / "metrics.jsonl")) == [0, 1, 2, 3]


def test_wait_for_summary_lease_ends_on_cancellation_or_expiry(mock_bucket, mock_clock):
    run_directory = files.resolve_path("gs://bucket/run")
    files.write_json(lease_path := run_directory / ".summary_locks/killed", {"names": ["shared"], "renewed_at": 0})
    cancelled = SimpleNamespace(wait=lambda _: True)
    with pytest.raises(InterruptedError), locks.lock_summaries(run_directory, cancelled):
        pass
    assert lease_path.exists()
    with locks.lock_summaries(run_directory, SimpleNamespace(wait=lambda _: mock_clock.sleep(1))):
        assert 30 < mock_clock.monotonic() < 35
        assert not lease_path.exists()


def test_renewed_bucket_lease_raises_input_error_and_expired_lease_is_removed(mock_bucket, mock_clock, monkeypatch):
    monkeypatch.setattr(locks, "_HEARTBEAT_INTERVAL_S", 0.125)
    advance_clock = mock_clock.sleep

    def sleep_through_heartbeats(delay_s):
        advance_clock(delay_s)
        time.sleep(delay_s * (delay_s == 3 * locks._HEARTBEAT_INTERVAL_S))

    mock_clock.sleep = sleep_through_heartbeats
    run_directory = files.resolve_path("gs://bucket/run")
    with (
        locks.lock_trials(run_directory, ["a", "b"]),
        locks.lock_trials(run_directory, ["c"]),
        pytest.raises(InputError, match="Another process is running b"),
        locks.lock_trials(run_directory, ["b", "d"]),
    ):
        pass
    files.write_json(run_directory / ".locks/expired", {"names": ["a"], "renewed_at": time.time()})
    with locks.lock_trials(run_directory, ["a"]):
        assert not (run_directory / ".locks/expired").exists()
    assert not files.list_directory(run_directory / ".locks")
