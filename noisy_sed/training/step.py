"""The compiled training step. It contains the methods and losses of a group of trials, and no setting of theirs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from noisy_sed.execution.dispatch import DispatchConfig
from noisy_sed.execution.loader import DeviceBatches, compute_patch_weights, gather_patches
from noisy_sed.methods.base import Batch, Method, Values
from noisy_sed.methods.losses import Loss
from noisy_sed.methods.selection import masked_mean
from noisy_sed.models.classifier import Classifier, Standardisation, Variables
from noisy_sed.tasks import Task
from noisy_sed.training.hooks import TracedHooks, gate_gradient


class TrainState(NamedTuple):
    """What a step updates."""

    variables: Variables
    optimiser_state: dict[str, Any]
    clip_states: dict[str, Values]  # by method; arrays of shape [clip_count, ...]


class Hyperparameters(NamedTuple):
    """The values that differ between epochs, seeds or trials. They are arguments, so they cause no compilation."""

    seed: Any
    learning_rate: Any
    weight_decay: Any
    l2: Any
    loss_index: Any  # into `StepBuilder.losses`
    loss_settings: Values
    method_values: dict[str, Values]
    method_is_active: dict[str, Any]


class StepInputs(NamedTuple):
    """Arrays of shape `[step_count, 1 or 2, batch]`, laid out as in `BatchPlan`."""

    labels: Any
    clip_indices: Any
    weights: Any


class StepOutputs(NamedTuple):
    """The results of each step."""

    losses: Any  # [step_count, batch]
    keep_mask: Any  # [step_count, batch]
    label_losses: Any  # the log loss of the given labels, shaped like the inputs
    loudness_weights: Any  # shaped like the inputs


def create_optimiser(learning_rate: Any = 0.0, weight_decay: Any = 0.0) -> optax.GradientTransformation:
    """Returns AdamW. Both arguments may be traced, and the optimiser's state does not depend on them."""
    return optax.named_chain(
        ("adam", optax.scale_by_adam()),
        ("weight_decay", optax.add_decayed_weights(weight_decay)),
        ("learning_rate", optax.scale_by_learning_rate(learning_rate)),
    )


@dataclasses.dataclass(frozen=True)
class StepBuilder:
    """The static part of a step. Its public methods are pure functions of one seed, to be compiled.

    Attributes:
      classifier: The model.
      task: Encodes the targets.
      losses: Every loss that some trial uses.
      methods: Every method that some trial enables, by name, in order of application.
    """

    classifier: Classifier
    task: Task
    losses: Sequence[Loss]
    methods: Mapping[str, type[Method]]

    def create_train_state(self, seed: jax.Array) -> TrainState:
        """Returns the initial weights and optimiser state of `seed`, without clip states."""
        variables = self.classifier.init_variables(_derive_key(seed, 0))
        return TrainState(variables, dict(create_optimiser().init(variables["params"])), {})  # type: ignore[arg-type]

    def run_steps(
        self,
        state: TrainState,
        standardisation: Standardisation,
        hyperparameters: Hyperparameters,
        batches: DeviceBatches,
        inputs: StepInputs,
    ) -> tuple[TrainState, StepOutputs]:
        """Applies `train_step` to the first `batches.batch_count` batches. Other rows of the outputs are 0."""

        def run_step(index: jax.Array | int, carry: tuple[TrainState, StepOutputs]) -> tuple[TrainState, StepOutputs]:
            state, outputs = carry
            spec, patch_frames = self.classifier.spec, self.classifier.patch_frames
            patches = [gather_patches(batches.frames, rows, spec, patch_frames) for rows in batches.start_rows[index]]
            step_inputs = jax.tree.map(lambda values: values[index], inputs)
            state, step_outputs = self.train_step(state, standardisation, hyperparameters, patches, step_inputs)
            return state, jax.tree.map(lambda values, new: values.at[index].set(new), outputs, step_outputs)

        step_count, _, batch_size = inputs.weights.shape
        per_example, per_patch = jnp.zeros((step_count, batch_size)), jnp.zeros(inputs.weights.shape)
        carry = state, StepOutputs(per_example, per_example.astype(bool), per_patch, per_patch)
        dispatch = DispatchConfig.from_numerics(self.classifier.numerics)
        return dispatch.run_loop(run_step, carry, batches.batch_count, step_count)

    def train_step(
        self,
        state: TrainState,
        standardisation: Standardisation,
        hyperparameters: Hyperparameters,
        patches: Sequence[jax.Array],
        inputs: StepInputs,
    ) -> tuple[TrainState, StepOutputs]:
        """Updates `state` on one batch.

        Args:
          state: Before the step.
          standardisation: Of the inputs.
          hyperparameters: Of this seed and epoch.
          patches: The examples and, optionally, their partners, each of shape `[batch, frames, size]`.
          inputs: Without the step axis.

        Returns:
          The new state, and the outputs without the step axis.
        """
        step_number = state.optimiser_state["adam"].count + 1
        key = _derive_key(hyperparameters.seed, step_number)
        hooks = TracedHooks(
            self.methods, hyperparameters.method_values, hyperparameters.method_is_active, state.clip_states, key
        )
        sides = []
        for side, (features, labels, clip_indices, weights) in enumerate(zip(patches, *inputs, strict=True)):
            model_inputs = standardisation.standardise_patches(hooks.augment_features(features, clip_indices, side))
            sides.append(Batch(model_inputs, self.task.encode_targets(labels), labels, clip_indices, weights))
        batch = hooks.transform_batch(*sides)
        collections = {name: values for name, values in state.variables.items() if name != "params"}

        def apply_model(params: Variables, collections: Variables) -> Any:
            rngs = {"dropout": key, "params": jax.random.fold_in(key, 0)}  # Flax's other streams fall back to params
            variables = {**collections, "params": params}
            return self.classifier.module.apply(variables, batch.inputs, train=True, rngs=rngs, mutable=[*collections])

        def compute_objective(params: Variables) -> tuple[jax.Array, Any]:
            (logits, _), new_collections = apply_model(params, collections)
            logits = logits.astype(jnp.float32)
            losses = hooks.transform_losses(self._compute_losses(logits, batch.targets, hyperparameters), logits, batch)
            keep_mask = hooks.select_examples(losses, batch)
            penalty = hyperparameters.l2 * self.classifier.compute_l2_penalty(params)
            return masked_mean(losses, keep_mask) + penalty, (logits, losses, keep_mask, dict(new_collections))

        params = state.variables["params"]
        gradients, (logits, losses, keep_mask, new_collections) = jax.grad(compute_objective, has_aux=True)(params)
        optimiser = create_optimiser(hyperparameters.learning_rate, hyperparameters.weight_decay)
        updates, optimiser_state = optimiser.update(gradients, state.optimiser_state, params)
        if "batch_stats" in collections:
            new_collections["batch_stats"] = self._debias_batch_stats(
                collections["batch_stats"],
                new_collections["batch_stats"],
                lambda stats: apply_model(params, collections | {"batch_stats": stats})[1]["batch_stats"],
                step_number,
            )
        variables = {**new_collections, "params": optax.apply_updates(params, updates)}
        label_losses = jnp.stack([self.task.compute_label_losses(logits, labels) for labels in inputs.labels])
        loudness_weights = jnp.stack([compute_patch_weights(features, self.classifier.spec) for features in patches])
        return (
            TrainState(variables, dict(optimiser_state), hooks.update_clip_states(logits, batch)),  # type: ignore[arg-type]
            StepOutputs(losses, keep_mask, label_losses, loudness_weights),
        )

    def _compute_losses(self, logits: jax.Array, targets: jax.Array, hyperparameters: Hyperparameters) -> jax.Array:
        settings, loss_index = hyperparameters.loss_settings, hyperparameters.loss_index
        if len(self.losses) == 1:
            return self.losses[0].compute_losses(logits, targets, settings)
        # `lax.switch` would make a GPU synchronise with the host.
        candidates = [
            loss.compute_losses(gate_gradient(logits, loss_index == index), targets, settings)
            for index, loss in enumerate(self.losses)
        ]
        return jnp.stack(candidates)[loss_index]

    def _debias_batch_stats(
        self, old: Variables, new: Variables, update: Callable[[Variables], Variables], step_number: jax.Array
    ) -> Variables:
        """Applies Adam's bias correction to running statistics, so that their initial values get no weight."""
        if (momentum := self.classifier.batch_norm_momentum) is not None:
            momenta = jax.tree.map(lambda _: momentum, old)
        else:  # the derivative of the update is the momentum, and the compiler removes the forward pass
            momenta = jax.jvp(update, [old], [optax.tree.ones_like(old)])[1]

        def debias(old: jax.Array, new: jax.Array, momentum: jax.Array) -> jax.Array:
            return jnp.where(momentum < 1, old + (new - old) / (1 - momentum**step_number), new)

        return jax.tree.map(debias, old, new, momenta)


def _derive_key(seed: jax.Array, step_number: jax.Array | int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), step_number)
