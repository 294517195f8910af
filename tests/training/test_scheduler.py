from noisy_sed.training.scheduler import CompilationGroup, SeedScheduler
from noisy_sed.training.state import SeedSpec
from tests.training.helpers import create_config


def create_groups():
    """Returns two compilation groups of 28 seeds each, with one slot per device."""
    config = create_config({"train.seeds_per_device": 1})
    return [
        CompilationGroup([config], None, None, [SeedSpec(trial, seed, config) for seed in range(28)])
        for trial in ("baseline", "dense")
    ]


def list_host_seeds(scheduler, host_index, claim=None):
    return [(spec.trial, spec.seed) for _, queue in scheduler.generate_queues(host_index, claim) for spec in queue]


def test_seeds_of_both_groups_start_at_once_given_enough_hosts():
    scheduler = SeedScheduler(create_groups(), host_count=16, devices_per_host=4)
    assert scheduler.count_busy_devices() == 56
    assert [len(list_host_seeds(scheduler, host_index)) for host_index in range(16)] == [4] * 14 + [0] * 2


def test_unassigned_seeds_go_to_first_host_that_claims_them():
    scheduler, claimed_names = SeedScheduler(create_groups(), host_count=3, devices_per_host=4), set()

    def claim_seed(name):
        is_unclaimed = name not in claimed_names
        claimed_names.add(name)
        return is_unclaimed

    seeds_by_host = [list_host_seeds(scheduler, host_index, claim_seed) for host_index in range(3)]
    assert [len(seeds) for seeds in seeds_by_host] == [48, 4, 4]
    assert len({seed for seeds in seeds_by_host for seed in seeds}) == 56
