"""Groups of trials that use one compiled step, and the assignment of their seeds to hosts."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from ml_collections import ConfigDict

from noisy_sed.data.dataset import Dataset
from noisy_sed.execution.dispatch import DispatchConfig
from noisy_sed.methods.base import Method
from noisy_sed.methods.losses import LOSSES, Loss, LossFunction
from noisy_sed.methods.registry import METHODS, create_enabled_methods
from noisy_sed.models.classifier import Classifier
from noisy_sed.training.state import SeedSpec

_MAX_SEEDS_PER_DEVICE = 8


@dataclasses.dataclass(frozen=True)
class CompilationGroup:
    """Trials that have the same data and shapes."""

    configs: list[ConfigDict]  # also of finished trials, so that the compiled step does not depend on the progress
    dataset: Dataset
    classifier: Classifier
    pending_seeds: list[SeedSpec]
    custom_loss: LossFunction | None = None  # replaces `loss.name`

    @functools.cached_property
    def methods(self) -> dict[str, type[Method]]:
        """The methods that some trial enables, in order of application."""
        names = {name for config in self.configs for name in create_enabled_methods(config)}
        return {name: method_class for name, method_class in METHODS.items() if name in names}

    @functools.cached_property
    def losses(self) -> dict[str, Loss]:
        """The losses that some trial uses, by `loss.name`."""
        names = sorted({config.loss.name for config in self.configs})
        return {name: LOSSES[name] if self.custom_loss is None else Loss(self.custom_loss) for name in names}

    def count_slots_per_device(self, device_count: int) -> int:
        """Returns the seeds per device. It exceeds 1 only if there are more seeds than `device_count`."""
        train = self.configs[0].train
        if not (max_count := train.seeds_per_device):
            max_patches = DispatchConfig.from_numerics(self.classifier.numerics).max_patches_per_device
            max_count = min(max(max_patches // train.batch_size, 1), _MAX_SEEDS_PER_DEVICE)
        return min(max_count, math.ceil(len(self.pending_seeds) / device_count))


@dataclasses.dataclass(frozen=True)
class SeedScheduler:
    """Gives each host enough seeds of one group to fill its slots, so that hosts can run different groups at once.

    Each remaining seed goes to the first host that has a free slot.
    """

    groups: Sequence[CompilationGroup]
    host_count: int
    devices_per_host: int

    def count_slots(self, group: CompilationGroup) -> int:
        """Returns the slots per host for `group`."""
        return self.devices_per_host * group.count_slots_per_device(self.host_count * self.devices_per_host)

    def count_busy_devices(self) -> int:
        """Returns the number of devices that start with a seed."""
        return sum(min(len(seeds), self.devices_per_host) for _, seeds in self._assign_initial_seeds())

    def generate_queues(
        self, host_index: int, claim: Callable[[str], bool]
    ) -> Iterator[tuple[CompilationGroup, Iterator[SeedSpec]]]:
        """Yields each group with a lazy queue of seeds for `host_index`. `claim(name)` is True on one host only."""
        assignments = self._assign_initial_seeds()
        assigned_ids = {id(spec) for _, seeds in assignments for spec in seeds}
        first_group, first_seeds = assignments[host_index] if host_index < len(assignments) else (None, [])
        for group in sorted(self.groups, key=lambda group: group is not first_group):
            unassigned = (spec for spec in group.pending_seeds if id(spec) not in assigned_ids)
            claimed = (spec for spec in unassigned if claim(f"{spec.trial}/{spec.seed}"))
            yield group, itertools.chain(first_seeds if group is first_group else [], claimed)

    def _assign_initial_seeds(self) -> list[tuple[CompilationGroup, Sequence[SeedSpec]]]:
        assignments = (
            (group, seeds)
            for group in self.groups
            for seeds in itertools.batched(group.pending_seeds, self.count_slots(group))  # noqa: B911
        )
        return list(itertools.islice(assignments, self.host_count))
