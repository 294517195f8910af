"""The grid search over the start epoch and threshold of discarding, from section 4.3 of Fonseca et al. (2019).

Their best settings on FSDnoisy18k are 5 patches from epoch 25 for the baseline (68.8 ± 0.9%), and m = 0.93 from
epoch 10 for DenSE (69.8 ± 0.7%).
"""

from collections.abc import Iterator

from ml_collections import ConfigDict

from noisy_sed.config import train_defaults


def get_config() -> ConfigDict:
    config = train_defaults()
    config.seeds = tuple(range(7))
    return config


def sweep() -> Iterator[dict]:
    for model, q in (("baseline", 0.5), ("dense", 0.7)):
        lq = {"model.name": model, "loss.name": "lq", "loss.q": q}
        yield {"name": f"{model}_lq", **lq}
        for n1 in (10, 15, 20, 25):
            start = {**lq, "discard.start_epoch": n1}
            for m in (0.93, 0.96, 0.99):
                yield {"name": f"{model}_n1_{n1}_m_{m}", **start, "discard.threshold": "max", "discard.m": m}
            for patches, percentile in ((1, 99.0), (3, 96.0), (5, 93.0)):  # of a batch of 64
                threshold = {"discard.threshold": "percentile", "discard.percentile": percentile}
                yield {"name": f"{model}_n1_{n1}_patches_{patches}", **start, **threshold}
