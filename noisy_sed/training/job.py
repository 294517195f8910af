"""The `train` command, from a config or a sweep to a run directory, as phases that all hosts run in step."""

import contextlib
import logging
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import flax.linen as nn
from ml_collections import ConfigDict

from noisy_sed.config import sweeps
from noisy_sed.errors import InputError, Interrupted, SeedError, format_item_list
from noisy_sed.inference.export import export_to_orbax
from noisy_sed.io import files, locks
from noisy_sed.methods.losses import LossFunction
from noisy_sed.ops import backend
from noisy_sed.runs import metadata
from noisy_sed.runs.directory import TrialDirectory
from noisy_sed.runs.results import Results
from noisy_sed.training import progress, summaries, worker
from noisy_sed.training.distributed import HostCoordinator, ShutdownSignal
from noisy_sed.training.trial_groups import CustomComponents, TrialGroup, prepare_trials
from noisy_sed.training.writers import verify_finished_seed

logger = logging.getLogger(__name__)

PendingSeeds = Mapping[str, list[int]]  # by trial name


def train(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    model: nn.Module | None = None,
    loss: LossFunction | None = None,
    *,
    sweep: sweeps.Sweep | None = None,
    trial: str | int | None = None,
) -> Results:
    """Trains every seed of `config`, or resumes doing so. Progress goes to the logger "noisy_sed".

    Args:
      config: From `config.train_defaults()` or a config file.
      workdir: The run directory, local or `gs://`.
      model: Replaces `config.model.name`. Its `__call__(patches, train)` returns `(logits, embedding)`.
      loss: Replaces `config.loss.name`. It maps `(logits, targets)` to one value per example.
      sweep: The rows that a config's `sweep()` yields.
      trial: The name or index of the only trial to run.

    Returns:
      The content of `results.json`.

    Raises:
      InputError: For an invalid setting or file.
      Interrupted: On Ctrl-C or SIGTERM, after saving.
      SeedError: If seeds failed, after the others have finished.
    """
    trials = sweeps.expand_sweep(config, sweep)
    return train_trials(config, trials, files.resolve_path(workdir), trial, CustomComponents(model, loss))


def train_trials(
    config: ConfigDict,
    trials: Sequence[sweeps.Trial],
    run_directory: Path,
    name_or_index: str | int | None = None,
    components: CustomComponents = CustomComponents(),  # noqa: B008  immutable
    report_summary: Callable[[str], None] = logger.info,
) -> Results:
    """Like `train`, for the expanded `trials` of `config`. The first host passes its summary to `report_summary`."""
    backend.warn_if_gpu_unused()
    hosts, shutdown = HostCoordinator(), ShutdownSignal()
    selected_names = {trial.name for trial in sweeps.select_trials(trials, name_or_index)}

    with hosts.synchronise_phase("prepare") as digests:
        metadata.read_existing_metadata(run_directory, "train")
        groups = prepare_trials(run_directory, trials, selected_names, components)
        digests.local = [[group.digest, *(dict(trial.fitted) for trial in group.trials)] for group in groups]
    if any(host_digests != digests.local for host_digests in digests.by_host):
        raise InputError(
            "The hosts have different clips, labels or fitted settings. Give each the same config.data.source."
        )
    directories = [group.get_directory(trial) for group in groups for trial in group.trials]

    with contextlib.ExitStack() as trial_locks:
        with hosts.synchronise_phase("begin") as pending:
            if hosts.is_first_host:
                trial_locks.enter_context(locks.lock_trials(run_directory, [trial.name for trial in directories]))
                _write_records(run_directory, config, trials, groups)
                pending.local = _find_pending_seeds(groups)
        pending_seeds = pending.by_host[0]

        with shutdown.handle_signals(), hosts.propagate_signals(shutdown), hosts.synchronise_phase("train") as signals:
            with _stop_all_hosts_on_error(shutdown), contextlib.suppress(Interrupted):
                if not all(directory.record_path.exists() for directory in directories):
                    raise InputError(f"The workdir {run_directory} is not the first host's. All hosts must use one.")
                compilations = [item for group in groups for item in group.generate_compilation_groups(pending_seeds)]
                worker.train_groups(run_directory, compilations, hosts, shutdown)
            signals.local = shutdown.signal_number
        if signal_number := max(signals.by_host):
            raise Interrupted(signal_number)

        with hosts.synchronise_phase("end") as results:
            if hosts.is_first_host:
                results.local = _write_final_files(run_directory, directories)

    if hosts.is_first_host and results.local["trials"]:
        report_summary(progress.format_summary(results.local, run_directory))
    _raise_seed_failures(directories, pending_seeds)
    return results.by_host[0]


def _write_records(
    run_directory: Path, config: ConfigDict, trials: Sequence[sweeps.Trial], groups: Sequence[TrialGroup]
) -> None:
    for group in groups:  # again, now that the trials are locked
        group.check_unchanged()
    with locks.lock_summaries(run_directory):
        existing = metadata.read_existing_metadata(run_directory, "train") or {"trials": [], "skipped": {}}
        skip_reasons = existing["skipped"]
        for group in groups:
            skip_reasons |= group.skip_reasons
            for trial in group.trials:
                skip_reasons.pop(trial.name, None)
        metadata.write_metadata(
            run_directory,
            "train",
            config.to_dict(),
            data=groups[0].dataset.name,
            classes=groups[0].dataset.task.classes,
            trials=list(dict.fromkeys([*existing["trials"], *(trial.name for trial in trials)])),
            skipped=skip_reasons,
        )
        for group in groups:  # processes that run different trials write the same clip records
            group.write_records()


def _find_pending_seeds(groups: Sequence[TrialGroup]) -> PendingSeeds:
    pending_seeds, finished_count = {}, 0
    for group in groups:
        for trial in group.trials:
            directories = map(group.get_directory(trial).get_seed_directory, trial.config.seeds)
            pending_seeds[trial.name] = [entry.seed for entry in directories if not verify_finished_seed(entry)]
            finished_count += len(trial.config.seeds) - len(pending_seeds[trial.name])
    if finished_count:
        logger.info(f"Seeds already finished: {finished_count}")
    return pending_seeds


@contextlib.contextmanager
def _stop_all_hosts_on_error(shutdown: ShutdownSignal) -> Iterator[None]:
    try:
        yield
    except BaseException:
        shutdown.request_shutdown(signal.SIGTERM)  # so that the other hosts save and exit too
        raise


def _write_final_files(run_directory: Path, directories: Sequence[TrialDirectory]) -> Results:
    results = summaries.write_summaries(run_directory)
    for directory in directories:
        for seed_directory in directory.list_finished_seeds():
            export_to_orbax(seed_directory)
    return results


def _raise_seed_failures(directories: Sequence[TrialDirectory], pending_seeds: PendingSeeds) -> None:
    if failures := [
        f"{directory.name}, seed {seed}: {reason}"
        for directory in directories
        for seed, reason in directory.read_failures().items()
        if seed in pending_seeds[directory.name]
    ]:
        raise SeedError(f"These seeds failed, and are excluded from the results:{format_item_list(failures)}")
