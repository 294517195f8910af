"""Writes checkpoints and metrics in the background, and restores seeds. A row is written after its checkpoint."""

import contextlib
import io
import logging
import shutil
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from noisy_sed.errors import InputError
from noisy_sed.io import files
from noisy_sed.methods.registry import METHODS
from noisy_sed.runs import checkpoints
from noisy_sed.runs.directory import SeedDirectory, TrialDirectory
from noisy_sed.training import summaries
from noisy_sed.training.state import SeedState, SlotState

logger = logging.getLogger(__name__)

History = list[dict[str, Any]]

_TENSORBOARD_TAGS = {
    "train_loss": "train/loss",
    "learning_rate": "train/learning_rate",
    "train_seconds": "train/seconds",
    "validation_accuracy": "validation/accuracy",
}


def verify_finished_seed(directory: SeedDirectory) -> bool:
    """Returns whether the seed in `directory` has finished. If its files are corrupt, marks it as unfinished."""
    if files.is_remote(directory.path) or not directory.is_finished():  # a bucket verifies its own objects
        return directory.is_finished()
    try:
        directory.read_outputs()
        if checkpoints.list_positions(directory):  # deleting all checkpoints to free space invalidates no result
            checkpoints.read_final_checkpoint(directory)
    except InputError:
        logger.warning(f"{directory.path} had finished, but a file is corrupt or missing. It is recomputed.")
        shutil.rmtree(directory.orbax_directory, ignore_errors=True)
        files.delete_file(directory.outputs_path)
    return directory.is_finished()


class _LastSave(NamedTuple):
    position: checkpoints.Position
    monotonic_time: float


class CheckpointWriter(contextlib.AbstractContextManager):
    """Writes one round of checkpoints to `run_directory` while the next trains. The next call raises its error."""

    def __init__(self, run_directory: Path) -> None:
        self._run_directory, self._executor = run_directory, ThreadPoolExecutor(1)
        self._pending_writes: list[Future[None]] = []
        self._last_saves: dict[SeedDirectory, _LastSave] = {}
        # Otherwise short epochs would wait for the bucket's limit on rewriting a seed's metrics.
        self._min_save_interval_s = 2 * files.BUCKET_WRITE_INTERVAL_S if files.is_remote(run_directory) else 0
        self.summary_writer = summaries.SummaryWriter(run_directory)

    def get_directory(self, seed: SeedState) -> SeedDirectory:
        """Returns the directory of `seed`."""
        return TrialDirectory(self._run_directory, seed.spec.trial).get_seed_directory(seed.spec.seed)

    def restore_seed(self, seed: SeedState, slot_state: SlotState) -> tuple[SeedState, SlotState]:
        """Returns the new `seed` and `slot_state` at their latest intact checkpoint, if there is one."""
        directory = self.get_directory(seed)
        files.delete_file(directory.failure_path)
        for partial_path in directory.checkpoint_directory.glob(".*.msgpack"):  # left by a killed write
            files.delete_file(partial_path)
        for epoch, step in checkpoints.list_positions(directory):
            try:
                checkpoint = checkpoints.read_checkpoint(directory, (epoch, step))
            except InputError as error:
                logger.warning(f"{error} Training repeats the work since the previous one.")
                continue
            slot_state = seed.restore_checkpoint(checkpoint, slot_state)
            self._submit_write(_append_metrics, directory, list(seed.history))
            logger.info(f"{seed.spec} resumes after epoch {epoch}" + f", step {step}" * bool(step))
            break
        self._last_saves[directory] = _LastSave(seed.position, time.monotonic())
        return seed, slot_state

    def get_deadline(self, seed: SeedState) -> float:
        """Returns the `time.monotonic()` at which `seed` must be saved again."""
        interval_s = max(seed.spec.config.checkpoint.every_seconds, self._min_save_interval_s)
        return self._last_saves[self.get_directory(seed)].monotonic_time + interval_s

    def is_due(self, seed: SeedState) -> bool:
        """Returns whether `seed` has finished, or its `checkpoint` settings require a save."""
        last_save, now = self._last_saves[self.get_directory(seed)], time.monotonic()
        has_enough_epochs = seed.epoch - last_save.position[0] >= seed.spec.config.checkpoint.every_epochs
        has_waited = now >= last_save.monotonic_time + self._min_save_interval_s
        return seed.is_finished or (has_enough_epochs and has_waited) or now > self.get_deadline(seed)

    def save_seeds(self, seeds: Mapping[int, SeedState], download_slots: Callable[[], list[SlotState]]) -> None:
        """Saves those of `seeds`, by slot index, that have advanced. Calls `download_slots` only if there are any."""
        writes, slot_states = [], list[SlotState]()
        for slot_index, seed in seeds.items():
            directory = self.get_directory(seed)
            if seed.position != self._last_saves[directory].position:
                slot_states = slot_states or download_slots()
                encoded = seed.create_checkpoint(slot_states[slot_index]).encode()
                writes.append((directory, seed.position, encoded, list(seed.history)))
            self._last_saves[directory] = _LastSave(seed.position, time.monotonic())
        if writes:
            self.wait_for_writes()
            for arguments in writes:
                self._submit_write(_write_seed, *arguments)
            self._submit_write(self.summary_writer.request_rebuild)

    def wait_for_writes(self) -> None:
        """Waits for the pending writes, and raises the first error."""
        while self._pending_writes:
            self._pending_writes.pop(0).result()

    def _submit_write(self, function: Callable[..., None], *arguments: Any) -> None:
        self._pending_writes.append(self._executor.submit(function, *arguments))

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown()
        self.summary_writer.close()
        self.wait_for_writes()  # also after an interrupt, which must not report a failed write as saved
        if not files.is_remote(self._run_directory):  # slow in a bucket, and a preempted host has little time
            summaries.write_metrics(self._run_directory)


def _write_seed(directory: SeedDirectory, position: checkpoints.Position, encoded: bytes, history: History) -> None:
    checkpoints.write_checkpoint(directory, position, encoded)
    _append_metrics(directory, history)


def _append_metrics(directory: SeedDirectory, history: History) -> None:
    """Appends the new rows. An epoch that is repeated after a corrupt checkpoint keeps its first row."""
    try:
        rows = files.read_json_lines(directory.metrics_path)
    except InputError:  # the checkpoint has the rows too
        rows = []
    if new_rows := history[len(rows) :]:
        files.write_text(directory.metrics_path, files.encode_json_lines(rows + new_rows))
    _write_tensorboard_events(directory.path, rows + new_rows)


def _write_tensorboard_events(directory: Path, rows: History) -> None:
    """Rewrites all rows, since a bucket cannot append. The content only grows, so TensorBoard can follow it."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    method_tags = {key: f"{method.metric_group}/{key}" for method in METHODS.values() for key in method.metric_defaults}
    tags, writer = method_tags | _TENSORBOARD_TAGS, RecordWriter(content := io.BytesIO())
    writer.write(Event(file_version="brain.Event:2").SerializeToString())
    for row in rows:
        values = [
            {"tag": tag, "simple_value": float(row[key])} for key, tag in tags.items() if row.get(key) is not None
        ]
        event = Event(wall_time=row["finished_at"], step=row["epoch"], summary={"value": values})
        writer.write(event.SerializeToString())
    if files.is_remote(path := directory / "events.out.tfevents.0.noisy_sed"):
        files.write_bytes(path, content.getvalue())
    else:
        path.write_bytes(content.getvalue())  # in place, because a running TensorBoard keeps the file open
