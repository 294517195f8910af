"""The epoch loop. It trains the seeds in all slots at once, and calls their methods' host hooks."""

import functools
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from noisy_sed.data.patches import PatchOutputs
from noisy_sed.data.sampling import BatchPlan, PatchSampler, RandomCropSampler, shuffle_into_batches
from noisy_sed.errors import InputError
from noisy_sed.execution.evaluator import Evaluator
from noisy_sed.execution.loader import BatchLoader, DeviceBatches, pad_rows
from noisy_sed.execution.sharding import SeedSharding
from noisy_sed.methods.base import EpochContext, convert_numeric_settings
from noisy_sed.training.distributed import ShutdownSignal
from noisy_sed.training.scheduler import CompilationGroup
from noisy_sed.training.state import SeedSpec, SeedState, SlotState
from noisy_sed.training.step import Hyperparameters, StepBuilder, StepInputs, StepOutputs

Seeds = Mapping[int, SeedState]  # by slot index


class Trainer:
    """Holds the features, the compiled functions and the seeds' weights of `group` on the devices of `sharding`.

    Weights are copied to the host only by `download_slots`.

    Attributes:
      seeds: The seeds that occupy a slot, by slot index.
    """

    def __init__(self, group: CompilationGroup, sharding: SeedSharding, shutdown: ShutdownSignal | None = None) -> None:
        config, dataset, classifier = group.configs[0], group.dataset, group.classifier
        self.dataset, self.sharding, self._shutdown = dataset, sharding, shutdown or ShutdownSignal()
        self.loader = BatchLoader(dataset.features, classifier.patch_frames, sharding, config.data.device_gb)
        self.evaluator = Evaluator(classifier, sharding)
        self.seeds: dict[int, SeedState] = {}
        self._group, self._validation_patches = group, dataset.find_regular_patches("validation")
        crop_count = config.crops.per_clip
        self._sampler = RandomCropSampler(dataset, crop_count) if crop_count else PatchSampler(dataset)
        self._batch_size = min(config.train.batch_size, self._sampler.max_patch_count)
        self._uses_partners = any(method_class.uses_partners for method_class in group.methods.values())
        train_patches = dataset.find_regular_patches("train")
        self._standardisation = self.evaluator.compute_standardisation(self.loader, dataset.patches, train_patches)
        builder = StepBuilder(classifier, dataset.task, list(group.losses.values()), group.methods)
        self._create_train_state = jax.jit(builder.create_train_state)
        self._run_steps = classifier.numerics.jit(sharding.map_over_slots(builder.run_steps), donate_argnums=0)
        self._select_variables = jax.jit(sharding.map_over_slots(_select_tree))
        self._compiled_steps: Any = None
        self._slot_states: Any = None  # a SlotState on the devices, with a leading slot axis

    def create_seed(self, spec: SeedSpec) -> tuple[SeedState, SlotState]:
        """Returns the initial state of the seed `spec`, on the host."""
        seed = SeedState(spec, self.dataset, self._batch_size, self._group.methods)
        train_state = jax.device_get(self._create_train_state(np.int32(spec.seed)))._replace(
            clip_states=seed.create_clip_states()
        )
        return seed, SlotState(train_state, train_state.variables, self._standardisation)

    def assign_slots(self, assignments: Mapping[int, tuple[SeedState, SlotState]]) -> None:
        """Uploads a seed to each free slot in `assignments`, by slot index."""
        slot_states: list[Any] = [*self.download_slots()] if self.seeds else [None] * self.sharding.slot_count
        for slot_index, (seed, slot_state) in assignments.items():
            self.seeds[slot_index], slot_states[slot_index] = seed, slot_state
        self.seeds = dict(sorted(self.seeds.items()))
        self._slot_states = self.sharding.upload_slots(slot_states)

    def download_slots(self) -> list[SlotState]:
        """Returns each slot's state on the host. It is valid until training continues."""
        return self.sharding.download_slots(self._slot_states)

    def run_epoch(self, deadline: float = float("inf")) -> None:
        """Trains and validates every seed for one epoch, and appends a row to its history.

        Once `time.monotonic()` passes `deadline`, it returns early, and the next call continues the epoch. After a
        shutdown signal it raises `Interrupted`, and leaves every seed in a state that can be saved.
        """
        self._begin_epoch(self.filter_seeds(lambda seed: not seed.position[1]))
        plans = {}
        for index, seed in self.filter_seeds().items():
            with seed.record_failure():
                plans[index] = self._plan_remaining_steps(seed)
        if plans:
            is_complete = self._train(plans, lambda: bool(self._shutdown.signal_number) or time.monotonic() > deadline)
            self._shutdown.check_interrupt()
            if is_complete and (seeds := self.filter_seeds()):
                self._validate(seeds)

    def filter_seeds(self, predicate: Callable[[SeedState], bool] = lambda _: True) -> dict[int, SeedState]:
        """Returns the seeds that have not failed and that satisfy `predicate`, by slot index."""
        return {index: seed for index, seed in self.seeds.items() if not seed.failure and predicate(seed)}

    def evaluate_slots(
        self, slot_indices: Collection[int], patch_indices: np.ndarray, with_embeddings: bool = False
    ) -> dict[int, PatchOutputs]:
        """Returns the outputs of `slot_indices` for the sorted `patch_indices` of the data set, by slot index."""
        indices = [patch_indices[: None if index in slot_indices else 0] for index in range(self.sharding.slot_count)]
        state, patches, check = self._slot_states.inference_state, self.dataset.patches, self._shutdown.check_interrupt
        outputs = self.evaluator.evaluate_patches(state, self.loader, patches, indices, with_embeddings, check)
        return {index: slot_outputs for index, slot_outputs in enumerate(outputs) if slot_outputs}

    def _begin_epoch(self, seeds: Seeds) -> None:
        cache: dict[tuple[bytes, bool], dict[int, PatchOutputs]] = {}

        def evaluate(slot_index: int, patch_indices: np.ndarray, with_embeddings: bool = False) -> PatchOutputs:
            # The slots run in parallel, so one pass serves every seed that requests the same patches.
            if (key := (patch_indices.tobytes(), with_embeddings)) not in cache:
                cache[key] = self.evaluate_slots(seeds, patch_indices, with_embeddings)
            seeds[slot_index].check_finite(cache[key][slot_index].logits, "the model's output")
            return cache[key][slot_index]

        new_states = []
        for slot_index, seed in seeds.items():
            context = EpochContext(seed.epoch, functools.partial(evaluate, slot_index))
            with seed.record_failure():
                for name, method in seed.active_methods.items():
                    if not isinstance(state := method.begin_epoch(seed.method_states[name], context), dict):
                        raise InputError(
                            f"Expected {type(method).__name__}.begin_epoch to return a dict, got {state!r}."
                        )
                    new_states.append((seed, name, state))
        for seed, name, state in new_states:  # only now, or a resume after an interrupt would apply a hook twice
            seed.method_states[name] = state

    def _plan_remaining_steps(self, seed: SeedState) -> BatchPlan:
        (epoch, step), methods = seed.position, seed.active_methods
        rng = np.random.default_rng([seed.spec.seed, epoch, 1])
        patch_indices = self._sampler.draw_patches(seed.compute_clip_mask(), seed.spec.config.crops.balance, rng)
        rng = np.random.default_rng([seed.spec.seed, epoch])
        plan = shuffle_into_batches(patch_indices, self._batch_size, rng)
        for method in methods.values():
            plan = method.plan_epoch(plan, rng)
        if self._uses_partners and plan.weights.shape[1] == 1:  # the compiled shape has partners, here of weight 0
            plan = plan.add_partners(plan.patch_indices[:, 0], plan.weights[:, 0])
        return plan.select_steps(slice(step, None))

    def _get_hyperparameters(self, seed: SeedState) -> Hyperparameters:
        config, group, active_methods = seed.spec.config, self._group, seed.active_methods
        loss_settings = {}
        for loss in group.losses.values():
            loss_settings.update(convert_numeric_settings(loss.settings, config.loss))
        for method in active_methods.values():
            loss_settings = method.adjust_loss_settings(loss_settings)
        return Hyperparameters(
            seed=np.int32(seed.spec.seed),
            learning_rate=np.float32(seed.schedule_state.learning_rate),
            weight_decay=np.float32(config.train.weight_decay),
            l2=np.float32(config.model.l2),
            loss_index=np.int32(list(group.losses).index(config.loss.name)),
            loss_settings=loss_settings,
            method_values={
                name: seed.methods[name].get_hyperparameters(state) for name, state in seed.method_states.items()
            },
            method_is_active={name: np.bool_(name in active_methods) for name in group.methods},
        )

    def _train(self, plans: Mapping[int, BatchPlan], should_pause: Callable[[], bool]) -> bool:
        """Returns whether the last step of the epoch was reached."""
        start_time, compile_seconds, completed_steps = time.perf_counter(), 0.0, 0
        seeds = {index: self.seeds[index] for index in plans}
        empty_plan, slot_indices = plans[min(plans)].select_steps(slice(0)), range(self.sharding.slot_count)
        slot_plans = [plans.get(index, empty_plan) for index in slot_indices]
        hyperparameters = self.sharding.upload_slots(
            [self._get_hyperparameters(seeds[index]) if index in seeds else None for index in slot_indices]
        )
        max_step_count = self._sampler.max_patch_count // self._batch_size
        steps_per_call = self.evaluator.dispatch.compute_steps_per_call(self._batch_size, max_step_count)

        def run_call(batches: DeviceBatches, steps: slice) -> StepOutputs:
            nonlocal compile_seconds
            inputs = [self._gather_inputs(plan.select_steps(steps), steps_per_call) for plan in slot_plans]
            train_state, _, standardisation = self._slot_states
            arguments = train_state, standardisation, hyperparameters, batches, self.sharding.upload_slots(inputs)
            if self._compiled_steps is None:
                compile_start_time = time.perf_counter()
                self._compiled_steps = self._run_steps.lower(*arguments).compile()
                compile_seconds = time.perf_counter() - compile_start_time
            train_state, outputs = self._compiled_steps(*arguments)
            self._slot_states = self._slot_states._replace(train_state=train_state)
            return outputs

        step_count = max(len(plan.weights) for plan in slot_plans)
        patch_indices = [plan.patch_indices for plan in slot_plans]
        calls = self.loader.map_batches(run_call, self._sampler.patches, patch_indices, steps_per_call, should_pause)
        with tqdm(desc="Training", total=step_count, unit="step", leave=False, disable=None) as progress_bar:
            for result, steps in calls:
                slot_outputs = self.sharding.download_slots(result)
                for index, seed in self.filter_seeds().items():
                    with seed.record_failure():
                        self._record_steps(seed, plans[index].select_steps(steps), slot_outputs[index])
                completed_steps = min(steps.stop, step_count)
                progress_bar.update(completed_steps - steps.start)
        for seed in seeds.values():
            seed.current_epoch.train_seconds += time.perf_counter() - start_time - compile_seconds
            seed.current_epoch.compile_seconds += compile_seconds
        return completed_steps == step_count

    def _gather_inputs(self, plan: BatchPlan, step_count: int) -> StepInputs:
        clip_indices = self._sampler.patches.clip_indices[pad_rows(plan.patch_indices, step_count)]
        labels = self.dataset.labels[clip_indices]
        return StepInputs(labels.astype(np.int32), clip_indices.astype(np.int32), pad_rows(plan.weights, step_count))

    def _record_steps(self, seed: SeedState, plan: BatchPlan, outputs: StepOutputs) -> None:
        losses, keep_mask, label_losses, loudness_weights = (values[: len(plan.weights)] for values in outputs)
        seed.check_finite(losses, "the loss")
        clip_indices = self._sampler.patches.clip_indices[plan.patch_indices]
        seed.current_epoch.add_steps(losses, keep_mask)
        # A mixed example counts for both of its clips, by their weights.
        weights = plan.weights * loudness_weights
        seed.clip_statistics.add_patches(clip_indices.ravel(), label_losses.ravel(), weights.ravel())
        for name, method in seed.active_methods.items():
            method.record_steps(seed.method_states[name], clip_indices[:, 0], keep_mask)

    def _validate(self, seeds: Seeds) -> None:
        start_time, task = time.perf_counter(), self.dataset.task
        clip_indices = self.dataset.patches.clip_indices[self._validation_patches]
        labels, best_mask = self.dataset.labels[clip_indices], np.zeros(self.sharding.slot_count, bool)
        for index, (logits, loudness_weights, _) in self.evaluate_slots(seeds, self._validation_patches).items():
            with (seed := seeds[index]).record_failure():
                seed.check_finite(logits, "the model's output")
                losses = task.compute_label_losses(logits, labels)
                seed.clip_statistics.add_patches(clip_indices, losses, loudness_weights)
                best_mask[index] = seed.end_epoch(
                    task.compute_validation_score(logits, labels),
                    validation_seconds=time.perf_counter() - start_time,
                    device=self.sharding.get_device_id(index),
                )
        train_state, best_variables, _ = self._slot_states
        best_variables = self._select_variables(best_mask, train_state.variables, best_variables)
        self._slot_states = self._slot_states._replace(best_variables=best_variables)


def _select_tree(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)
