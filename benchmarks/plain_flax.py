"""Reference implementations for tests and benchmarks: the models in stock Flax layers, and a plain training loop.

The variable paths equal those of `noisy_sed.models`, so the two implementations can exchange variables.
"""

import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax


def _apply_batch_norm(x: jax.Array, train: bool) -> jax.Array:
    return nn.BatchNorm(not train, momentum=0.99, epsilon=1e-3)(x)


class Baseline(nn.Module):
    """The reference for `noisy_sed.models.Baseline`."""

    class_count: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> tuple[jax.Array, jax.Array]:
        for layer_index, features in enumerate((24, 48, 48)):
            x = nn.Conv(features, (5, 5))(nn.relu(_apply_batch_norm(x, train)))
            x = nn.relu(_apply_batch_norm(x, train))
            if layer_index < 2:
                x = nn.max_pool(x, (4, 2), (4, 2))
        dropout = nn.Dropout(0.5, deterministic=not train)
        embedding = nn.relu(nn.Dense(64, name="hidden")(dropout(x.reshape(len(x), -1))))
        return nn.Dense(self.class_count, name="logits")(dropout(embedding)), embedding


class Block(nn.Module):
    """The reference for `noisy_sed.models.cnn.Block`."""

    features: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        branch = nn.Conv(self.features, (1, 1))(nn.relu(_apply_batch_norm(x, train)))
        branch = nn.Conv(self.features, (3, 3))(nn.relu(_apply_batch_norm(branch, train)))
        squeezed = nn.relu(nn.Dense(self.features // 2)(branch.mean((1, 2))))
        gate = nn.sigmoid(nn.Dense(self.features)(squeezed))
        return nn.max_pool(jnp.concatenate([branch * gate[:, None, None], x], -1), (2, 2), (2, 2), "SAME")


class DenSE(nn.Module):
    """The reference for `noisy_sed.models.DenSE`."""

    class_count: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> tuple[jax.Array, jax.Array]:
        x = _apply_batch_norm(x, train)
        x = jnp.concatenate([x, nn.Conv(15, (3, 3))(x)], -1)
        for features in (16, 32, 64, 128):
            x = Block(features)(x, train)
        x = nn.relu(_apply_batch_norm(x, train))
        flattened = nn.Dropout(0.5, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(self.class_count, name="logits")(flattened), x.mean((1, 2))


class Compact(nn.Module):
    """The reference for `noisy_sed.models.Compact`."""

    class_count: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> tuple[jax.Array, jax.Array]:
        row_count, column_count = x.shape[1] // 2, x.shape[2] // 2
        padded = jnp.pad(x[:, : 2 * row_count, : 2 * column_count], [(0, 0), (2, 2), (2, 2), (0, 0)])
        window_elements = [
            padded[:, 2 * block_row + row :: 2, 2 * block_column + column :: 2][:, :row_count, :column_count]
            for block_row, block_column, row, column in np.ndindex(3, 3, 2, 2)
        ]
        frequency_coordinate = 0 * window_elements[0] + jnp.linspace(-1.5, 1.5, column_count)[:, None]
        x = jnp.concatenate([*window_elements, *[frequency_coordinate] * 4], -1)
        for layer_index, features in enumerate((24, 48, 96, 128)):
            x = nn.relu(_apply_batch_norm(nn.Conv(features, (3, 3) if layer_index else (1, 1))(x), train))
            if layer_index < 3:
                x = nn.max_pool(x, window := (min(x.shape[1], 2), min(x.shape[2], 2)), window)
        embedding = jnp.concatenate([x.mean((1, 2)), x.mean(2).max(1)], -1)
        return nn.Dense(self.class_count, name="logits")(nn.Dropout(0.5, deterministic=not train)(embedding)), embedding


class SmallNet(nn.Module):
    """An example of a custom model, which has no built-in equivalent."""

    class_count: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> tuple[jax.Array, jax.Array]:
        for features in (16, 32, 64):
            x = nn.relu(nn.BatchNorm(not train, momentum=0.9)(nn.Conv(features, (3, 3), 2)(x)))
        embedding = x.mean((1, 2))
        return nn.Dense(self.class_count)(nn.Dropout(0.2, deterministic=not train)(embedding)), embedding


MODELS = {"baseline": Baseline, "dense": DenSE, "compact": Compact, "custom": SmallNet}


def train(model: str, classes: int, bands: int, batch: int, steps: int, repeats: int) -> dict[str, list[float]]:
    """Times a conventional Flax training loop on random patches that are resident on the device.

    Args:
      model: A key of `MODELS`.
      classes: The number of classes.
      bands: The number of mel bands.
      batch: The batch size.
      steps: The number of steps per measurement.
      repeats: The number of measurements, after one warm-up step.

    Returns:
      The milliseconds per step of each measurement, under the key "step_ms".
    """
    module, optimiser = MODELS[model](classes), optax.adam(1e-3)
    rng = np.random.default_rng(0)
    patches = jnp.asarray(rng.standard_normal((4 * batch, 100, bands, 1), np.float32))
    labels = jnp.asarray(rng.integers(classes, size=len(patches)))
    variables = jax.jit(lambda: module.init(jax.random.key(0), patches[:1], False))()

    def train_step(state: tuple, patches: jax.Array, labels: jax.Array, rows: jax.Array, step_index: int) -> tuple:
        params, batch_stats, optimiser_state = state

        def compute_loss(params: dict) -> tuple:
            rngs = {"dropout": jax.random.fold_in(jax.random.key(0), step_index)}
            variables = {"params": params, "batch_stats": batch_stats}
            (logits, _), mutated = module.apply(variables, patches[rows], True, rngs=rngs, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows]).mean(), mutated

        gradients, mutated = jax.grad(compute_loss, has_aux=True)(params)
        updates, optimiser_state = optimiser.update(gradients, optimiser_state)
        return optax.apply_updates(params, updates), mutated["batch_stats"], optimiser_state

    train_step = jax.jit(train_step, donate_argnums=0)
    state = variables["params"], variables["batch_stats"], optimiser.init(variables["params"])
    step_times_ms = []
    for step_count in (1, *[steps] * repeats):
        start_s = time.perf_counter()
        for step_index in range(step_count):
            state = train_step(state, patches, labels, rng.permutation(len(patches))[:batch], step_index)
        jax.block_until_ready(state)
        step_times_ms.append((time.perf_counter() - start_s) / step_count * 1e3)
    return {"step_ms": step_times_ms[1:]}
