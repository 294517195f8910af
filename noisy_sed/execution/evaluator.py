"""Passes over many patches without training: the model's outputs, and the features' statistics."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from noisy_sed.data.patches import Patches, PatchOutputs
from noisy_sed.execution.dispatch import DispatchConfig
from noisy_sed.execution.loader import (
    BatchLoader,
    DeviceBatches,
    compute_patch_weights,
    gather_patches,
    split_into_batches,
)
from noisy_sed.execution.sharding import SeedSharding
from noisy_sed.models.classifier import Classifier, InferenceState, Standardisation

_STATISTICS_BATCH_SIZE, _STATISTICS_BATCHES_PER_CALL = 16, 64
_MIN_STD = 1e-3  # a feature below this is constant, such as a mel band that covers no FFT bin


class Evaluator:
    """Runs `classifier` in inference mode on every slot of `sharding`. All calls have one shape, and compile once."""

    def __init__(self, classifier: Classifier, sharding: SeedSharding) -> None:
        self.classifier, self.sharding = classifier, sharding
        self.dispatch = DispatchConfig.from_numerics(classifier.numerics)
        self._evaluate_call = classifier.numerics.jit(sharding.map_over_slots(self._evaluate_batches))

    def evaluate_patches(
        self,
        state: InferenceState,
        loader: BatchLoader,
        patches: Patches,
        slot_indices: Sequence[np.ndarray],
        with_embeddings: bool = False,
        check_interrupt: Callable[[], None] = lambda: None,
    ) -> list[PatchOutputs | None]:
        """Computes the model's outputs.

        Args:
          state: On the devices, with a leading slot axis.
          loader: Provides the features.
          patches: The patches that the indices refer to.
          slot_indices: Each slot's sorted patch indices.
          with_embeddings: Whether to return each clip's embedding.
          check_interrupt: Called before each device call, and may raise.

        Returns:
          Each slot's outputs, or None for a slot without indices.
        """

        def evaluate_call(batches: DeviceBatches, _: slice) -> PatchOutputs:
            check_interrupt()
            outputs = self._evaluate_call(state, batches)
            return outputs if with_embeddings else outputs._replace(embeddings=None)

        collectors = [_OutputCollector(patches.clip_indices[indices]) for indices in slot_indices]
        batch_size = self.dispatch.compute_inference_batch_size(
            self.classifier.patch_frames * self.classifier.spec.size
        )
        batched = [split_into_batches(indices, batch_size) for indices in slot_indices]
        map_batches = loader.map_batches if self.dispatch.on_accelerator else loader.map_batches_in_threads
        for result, _ in map_batches(evaluate_call, patches, batched, self.dispatch.inference_batches_per_call):
            for collector, outputs in zip(collectors, self.sharding.download_slots(result), strict=True):
                collector.add_outputs(outputs)
        return [collector.merge_outputs() for collector in collectors]

    def compute_standardisation(self, loader: BatchLoader, patches: Patches, indices: np.ndarray) -> Standardisation:
        """Returns each feature's mean and standard deviation over the `indices` of `patches`."""
        spec = self.classifier.spec

        def compute_moments(batches: DeviceBatches) -> tuple[jax.Array, jax.Array]:
            def compute_batch_moments(start_rows: jax.Array) -> tuple[jax.Array, jax.Array]:
                values = gather_patches(batches.frames, start_rows, spec, self.classifier.patch_frames)
                return jnp.mean(values, 1), jnp.var(values, 1)

            return jax.lax.map(compute_batch_moments, batches.start_rows)

        compiled = jax.jit(self.sharding.map_over_slots(compute_moments))
        # One slot does all the work, so that the sums do not depend on the number of devices.
        slot_indices = [indices, *[indices[:0]] * (self.sharding.slot_count - 1)]
        batched = [split_into_batches(values, _STATISTICS_BATCH_SIZE) for values in slot_indices]
        calls = loader.map_batches(lambda batches, _: compiled(batches), patches, batched, _STATISTICS_BATCHES_PER_CALL)
        total, square_total, remaining_count = np.zeros(spec.size), np.zeros(spec.size), len(indices)
        for result, _ in calls:
            means, variances = (np.asarray(part, float)[0].reshape(-1, spec.size)[:remaining_count] for part in result)
            total += means.sum(0)
            square_total += (variances + means**2).sum(0)
            remaining_count -= len(means)
        mean = total / len(indices)
        std = np.sqrt(np.maximum(square_total / len(indices) - mean**2, 0))
        constant_mask = std <= _MIN_STD * (1 if spec.is_log_power else std.mean())  # other features have any scale
        return Standardisation(mean.astype(np.float32), np.where(constant_mask, 1, std).astype(np.float32))

    def _evaluate_batches(self, state: InferenceState, batches: DeviceBatches) -> PatchOutputs:
        classifier, max_batch_count = self.classifier, len(batches.start_rows)

        @jax.jit  # traced once, for both its shapes and its values
        def evaluate_batch(start_rows: jax.Array) -> PatchOutputs:
            patches = gather_patches(batches.frames, start_rows, classifier.spec, classifier.patch_frames)
            logits, embeddings = classifier.compute_outputs(state, patches)
            return PatchOutputs(logits, compute_patch_weights(patches, classifier.spec), embeddings)

        def add_batch(index: jax.Array, outputs: PatchOutputs) -> PatchOutputs:
            new_outputs = evaluate_batch(batches.start_rows[index])
            return jax.tree.map(lambda values, new: values.at[index].set(new), outputs, new_outputs)

        shapes = evaluate_batch.eval_shape(batches.start_rows[0])
        outputs = jax.tree.map(lambda shape: jnp.zeros((max_batch_count, *shape.shape)), shapes)
        outputs = self.dispatch.run_loop(add_batch, outputs, batches.batch_count, max_batch_count)
        return jax.tree.map(lambda values: values.reshape(-1, *values.shape[2:]), outputs)


class _OutputCollector:
    """Concatenates one slot's calls. It pools embeddings incrementally, since those of all patches may not fit."""

    def __init__(self, clip_indices: np.ndarray) -> None:
        self._clip_rows = np.unique(clip_indices, return_inverse=True)[1]
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []
        self._embedding_sums: np.ndarray | None = None
        self._patch_count = 0

    def add_outputs(self, outputs: PatchOutputs) -> None:
        """Appends the `outputs` of one call, which have per-patch embeddings, without their padding."""
        rows = self._clip_rows[self._patch_count :][: len(outputs.logits)]
        if not len(rows):
            return
        self._patch_count += len(rows)
        logits, weights, embeddings = jax.tree.map(lambda values: values[: len(rows)], outputs)
        self._parts.append((logits.copy(), weights.copy()))
        if embeddings is not None:
            if self._embedding_sums is None:
                self._embedding_sums = np.zeros((self._clip_rows[-1] + 1, embeddings.shape[1]))
            distinct_rows, starts = np.unique(rows, return_index=True)
            self._embedding_sums[distinct_rows] += np.add.reduceat(embeddings * weights[:, None], starts, dtype=float)

    def merge_outputs(self) -> PatchOutputs | None:
        """Returns the outputs of all calls, or None if the slot had no patches."""
        if not self._parts:
            return None
        logits, weights = map(np.concatenate, zip(*self._parts, strict=True))
        if self._embedding_sums is None:
            return PatchOutputs(logits, weights, None)
        embeddings = self._embedding_sums / np.bincount(self._clip_rows, weights)[:, None]
        return PatchOutputs(logits, weights, embeddings.astype(np.float32))
