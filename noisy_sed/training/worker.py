"""One host's part of training. It keeps the slots full: a seed that finishes or fails frees its slot for the next."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from noisy_sed.errors import Interrupted
from noisy_sed.execution.sharding import SeedSharding
from noisy_sed.inference.trained_model import TrainedModel
from noisy_sed.io import files
from noisy_sed.training import outputs, progress
from noisy_sed.training.distributed import HostCoordinator, ShutdownSignal
from noisy_sed.training.scheduler import CompilationGroup, SeedScheduler
from noisy_sed.training.state import SeedSpec
from noisy_sed.training.trainer import Trainer
from noisy_sed.training.writers import CheckpointWriter

logger = logging.getLogger(__name__)


def train_groups(
    run_directory: Path, groups: Sequence[CompilationGroup], hosts: HostCoordinator, shutdown: ShutdownSignal
) -> None:
    """Trains the pending seeds of `groups` that this one of `hosts` gets, until done or until `shutdown`."""
    scheduler, device_count = SeedScheduler(groups, hosts.host_count, jax.local_device_count()), jax.device_count()
    if groups and hosts.is_first_host:
        logger.info(progress.format_devices(sum(len(group.pending_seeds) for group in groups)))
        if idle_count := device_count - scheduler.count_busy_devices():
            logger.warning(
                f"{idle_count} of the {device_count} devices will idle, since a seed uses one. Add seeds or trials."
            )
    with CheckpointWriter(run_directory) as writer:
        for group, queue in scheduler.generate_queues(hosts.host_index, hosts.claim_seed):
            shutdown.check_interrupt()
            if first_specs := list(itertools.islice(queue, scheduler.count_slots(group))):
                sharding = SeedSharding.from_local_devices(len(first_specs), group.count_slots_per_device(device_count))
                # The trainer is not kept, which frees the device memory for the next group's features.
                _train_queue(Trainer(group, sharding, shutdown), itertools.chain(first_specs, queue), writer)


def _train_queue(trainer: Trainer, queue: Iterator[SeedSpec], writer: CheckpointWriter) -> None:
    logger.info(progress.format_model(trainer))
    try:
        while True:
            free_slots = [index for index in trainer.sharding.fill_order if index not in trainer.seeds]
            specs = zip(free_slots, queue, strict=False)  # takes no seed from the queue without a slot for it
            if assignments := {index: writer.restore_seed(*trainer.create_seed(spec)) for index, spec in specs}:
                trainer.assign_slots(assignments)
            if not trainer.seeds:
                return
            if any(seed.is_finished or seed.failure for seed in trainer.seeds.values()):
                _finalise_seeds(trainer, writer)
            else:
                _advance_seeds(trainer, writer)
    except Interrupted:
        writer.save_seeds(trainer.filter_seeds(), trainer.download_slots)
        raise


def _advance_seeds(trainer: Trainer, writer: CheckpointWriter) -> None:
    start_epochs = {index: seed.epoch for index, seed in trainer.seeds.items()}
    trainer.run_epoch(deadline=min(map(writer.get_deadline, trainer.seeds.values())))
    writer.save_seeds(trainer.filter_seeds(writer.is_due), trainer.download_slots)
    for index, seed in trainer.seeds.items():
        if seed.epoch > start_epochs[index]:
            logger.info(progress.format_epoch(seed))


def _finalise_seeds(trainer: Trainer, writer: CheckpointWriter) -> None:
    """Writes the outputs of finished seeds and the reason of failed ones, and frees their slots."""
    dataset = trainer.dataset
    if finished_seeds := trainer.filter_seeds(lambda seed: seed.is_finished):
        all_patches = np.arange(len(dataset.patches.clip_indices))
        patch_outputs = trainer.evaluate_slots(finished_seeds, all_patches, with_embeddings=True)
        slot_states = trainer.download_slots()
        writer.wait_for_writes()  # the outputs mark a seed as finished, so its last checkpoint must exist first
        for index, seed in finished_seeds.items():
            with seed.record_failure():
                seed.check_finite(patch_outputs[index].logits, "the model's output")
                states = [slot_states[index].inference_state]
                model = TrainedModel(seed.spec.config, dataset.task, dataset.extractor, trainer.evaluator, states)
                outputs.write_outputs(writer.get_directory(seed), seed, dataset, model, patch_outputs[index])
                writer.summary_writer.request_rebuild(with_results=True)
    for seed in trainer.seeds.values():
        if seed.failure:
            logger.warning(f"{seed.spec} failed. {seed.failure}")
            files.write_text(writer.get_directory(seed).failure_path, seed.failure + "\n")
    trainer.seeds = trainer.filter_seeds(lambda seed: not seed.is_finished)
