"""The grid search over mixup, from section 4.2 of Fonseca et al. (2019).

Their best setting on FSDnoisy18k is alpha = 0.3 after a warm-up of 10 epochs (68.4 ± 0.5%). They list these alphas
for runs with a warm-up only. This grid also applies them without one, with both values of `mixup.partners`.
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
    yield {"name": "cce"}
    starts = (0, "intra"), (0, "inter"), (5, "intra"), (10, "intra")
    for (warmup, partners), alpha in itertools.product(starts, (0.1, 0.2, 0.3, 0.4, 1.0, 2.0)):
        settings = {"mixup.alpha": alpha, "mixup.warmup_epochs": warmup, "mixup.partners": partners}
        yield {"name": f"{partners}_warmup_{warmup}_alpha_{alpha}", **settings}
