"""Loads batches of patches on the device, from resident features or by streaming."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from noisy_sed.concurrency import map_concurrently
from noisy_sed.data.patches import Patches
from noisy_sed.execution.sharding import Replicated, SeedSharding
from noisy_sed.features.base import FeatureSpec, compute_loudness_weights
from noisy_sed.features.store import Features
from noisy_sed.ops.backend import get_platform
from noisy_sed.process import CPU_COUNT

_UPLOAD_BLOCK_BYTES = 2**16 * 96 * 2
_MAX_UPLOAD_BLOCK_FRAMES = 2**16
_MAX_ROUNDED_BLOCK_COUNT = 16
_CPU_RESIDENT_GB = 2.0
_PATCHES_PER_RELEASE = 128


class DeviceBatches(NamedTuple):
    """One slot's input to one device call."""

    frames: Any  # stored features, [frame_count, size]
    start_rows: Any  # each patch's first row in `frames`, [max_batch_count, ..., batch]
    batch_count: Any  # the number of batches that are not padding


def gather_patches(frames: jax.Array, start_rows: jax.Array, spec: FeatureSpec, patch_frames: int) -> jax.Array:
    """Returns the float32 patches at `start_rows` of the stored `frames`, shape `[batch, patch_frames, spec.size]`."""
    patches = jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(frames, start, patch_frames))(start_rows)
    return spec.decode_values(patches)


def compute_patch_weights(patches: jax.Array, spec: FeatureSpec) -> jax.Array:
    """Returns the loudness weights of `[batch, frames, size]` patches, or 1 if `spec` has no level."""
    return (
        compute_loudness_weights(patches.max((1, 2)), spec.loudness_exponent)
        if spec.is_log_power
        else jnp.ones(len(patches))
    )


def pad_rows(values: np.ndarray, row_count: int) -> np.ndarray:
    """Appends rows of zeros to `values` up to `row_count`, so that a short call has the compiled shape."""
    padded = np.zeros((row_count, *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    return padded


def split_into_batches(indices: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns `indices` in order, shape `[batch_count, batch_size]`, with the last batch padded."""
    return pad_rows(indices, len(indices) + -len(indices) % batch_size).reshape(-1, batch_size)


class BatchLoader:
    """Provides patches of `features`. Resident and streamed features give the same results.

    Args:
      features: Each clip's stored features.
      patch_frames: The length of a patch.
      sharding: The slots to load for.
      device_gb: Larger features are streamed. By default half the device's memory.
    """

    def __init__(
        self, features: Features, patch_frames: int, sharding: SeedSharding, device_gb: float | None = None
    ) -> None:
        self._features, self._patch_frames, self._sharding = features, patch_frames, sharding
        self._clip_offsets = np.cumsum([0, *map(len, features.arrays)])
        self._size, self._dtype = features.arrays[0].shape[1], features.arrays[0].dtype
        self._frame_bytes = self._size * self._dtype.itemsize
        if device_gb is None:
            limit_bytes = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
            device_gb = limit_bytes / 2e9 if limit_bytes else _CPU_RESIDENT_GB / sharding.mesh.size
        self.is_streamed = self._clip_offsets[-1] * self._frame_bytes > device_gb * 1e9
        self._resident_frames = None if self.is_streamed else Replicated(self._upload_features())
        self._max_pending_calls = 1 if get_platform() == "cpu" else 2  # a CPU has no launch latency to hide

    def map_batches(
        self,
        function: Callable[[DeviceBatches, slice], Any],
        patches: Patches,
        slot_indices: Sequence[np.ndarray],
        batches_per_call: int,
        should_pause: Callable[[], bool] = lambda: False,
    ) -> Iterator[tuple[Any, slice]]:
        """Calls `function` on consecutive ranges of batches. The host prepares a call while the previous one runs.

        Args:
          function: Takes the batches of all slots, and their range.
          patches: The patches that the indices refer to.
          slot_indices: Each slot's patch indices, shape `[batch_count, ..., batch]`. The counts may differ.
          batches_per_call: The length of a range.
          should_pause: Checked before each call but the first. True ends the iteration.

        Yields:
          Each call's result, still on the device, and its range.
        """
        pending: collections.deque[tuple[Any, slice]] = collections.deque()
        for first_batch in range(0, max(map(len, slot_indices)), batches_per_call):
            batches, batch_range = self._load_range(patches, slot_indices, first_batch, batches_per_call)
            completed = [jax.block_until_ready(pending.popleft())] if len(pending) == self._max_pending_calls else []
            if first_batch and should_pause():
                yield from completed
                break
            pending.append((function(batches, batch_range), batch_range))
            yield from completed
        yield from pending

    def map_batches_in_threads(
        self,
        function: Callable[[DeviceBatches, slice], Any],
        patches: Patches,
        slot_indices: Sequence[np.ndarray],
        batches_per_call: int,
    ) -> Iterator[tuple[Any, slice]]:
        """Like `map_batches`, for independent calls on a CPU: a core runs a small call faster than several share it."""

        def run_call(first_batch: int) -> tuple[Any, slice]:
            batches, batch_range = self._load_range(patches, slot_indices, first_batch, batches_per_call)
            return jax.block_until_ready(function(batches, batch_range)), batch_range

        with ThreadPoolExecutor(CPU_COUNT) as pool:
            first_batches = range(0, max(map(len, slot_indices)), batches_per_call)
            yield from pool.map(run_call, first_batches, buffersize=2 * CPU_COUNT)

    def _load_range(
        self, patches: Patches, slot_indices: Sequence[np.ndarray], first_batch: int, batch_count: int
    ) -> tuple[DeviceBatches, slice]:
        batch_range = slice(first_batch, first_batch + batch_count)
        return self._load_batches(patches, [indices[batch_range] for indices in slot_indices], batch_count), batch_range

    def _load_batches(self, patches: Patches, slot_indices: Sequence[np.ndarray], batch_count: int) -> DeviceBatches:
        batch_counts = np.array([len(indices) for indices in slot_indices], np.int32)
        padded = np.stack([pad_rows(indices, batch_count) for indices in slot_indices])
        if not self.is_streamed:
            start_rows = self._clip_offsets[patches.clip_indices[padded]] + patches.start_frames[padded]
            arrays = self._sharding.shard_arrays((start_rows.astype(np.int32), batch_counts))
            return DeviceBatches(self._resident_frames, *arrays)
        length = self._patch_frames
        frames = np.zeros((len(slot_indices), padded[0].size * length, self._size), self._dtype)
        for slot_frames, indices in zip(frames, slot_indices, strict=True):
            locations = zip(patches.clip_indices[indices].flat, patches.start_frames[indices].flat, strict=True)
            for row, (clip_index, start) in enumerate(locations):
                slot_frames[row * length : (row + 1) * length] = self._features.arrays[clip_index][
                    start : start + length
                ]
                if row % _PATCHES_PER_RELEASE == 0:
                    self._features.release_pages()
        start_rows = np.arange(padded[0].size, dtype=np.int32).reshape(padded[0].shape) * length
        return self._sharding.shard_arrays(
            DeviceBatches(frames, np.broadcast_to(start_rows, padded.shape), batch_counts)
        )

    def _upload_features(self) -> jax.Array:
        """Copies a few blocks at a time, in threads, so that the host never holds a second copy."""
        frame_count = int(self._clip_offsets[-1])
        block_frames = min(_UPLOAD_BLOCK_BYTES // self._frame_bytes, _MAX_UPLOAD_BLOCK_FRAMES)
        block_count = -(-frame_count // block_frames)
        if block_count < _MAX_ROUNDED_BLOCK_COUNT:
            block_count = 1 << (block_count - 1).bit_length()  # few shapes, so that small data sets reuse compilations
        shape = block_count * block_frames, self._size
        frames = jnp.zeros(shape, self._dtype, device=self._sharding.replicated_sharding)
        load_block = functools.partial(self._upload_block, row_count=block_frames)
        first_rows, block_bytes = range(0, frame_count, block_frames), block_frames * self._frame_bytes
        for first_row, block in map_concurrently(load_block, first_rows, {}, get_size=lambda _: block_bytes):
            frames = _write_block(frames.block_until_ready(), block, first_row)
        return frames

    def _upload_block(self, first_row: int, row_count: int) -> jax.Array:
        block, offsets = np.zeros((row_count, self._size), self._dtype), self._clip_offsets - first_row
        first_clip, end_clip = np.searchsorted(offsets[:-1], [0, row_count - 1], "right") - (1, 0)
        parts = list(self._features.arrays[first_clip:end_clip])
        parts[-1] = parts[-1][: row_count - offsets[end_clip - 1]]
        parts[0] = parts[0][-offsets[first_clip] :]
        np.concatenate(parts, out=block[: min(offsets[end_clip], row_count)])
        self._features.release_pages()
        return jax.device_put(block, self._sharding.replicated_sharding)


_write_block = jax.jit(
    lambda frames, block, first_row: jax.lax.dynamic_update_slice(frames, block, (first_row, 0)), donate_argnums=0
)
