"""The grid search over the start epoch and percentile of pruning, from section 4.3 of Fonseca et al. (2019).

The percentiles remove about 100 to 500 of FSDnoisy18k's 13,441 training clips. Their best settings are 200 clips after
20 epochs for the baseline (69.0 ± 0.6%), and 400 after 15 epochs for DenSE (70.2 ± 0.5%).
"""

import itertools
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
        for n1, percentile in itertools.product((10, 15, 20), (99.25, 98.5, 97.75, 97.0, 96.25)):
            prune = {"prune.threshold": "percentile", "prune.percentile": percentile, "prune.start_epoch": n1}
            yield {"name": f"{model}_n1_{n1}_percentile_{percentile}", **lq, **prune}
