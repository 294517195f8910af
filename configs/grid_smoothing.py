"""The grid search over label smoothing, from section 4.1 of Fonseca et al. (2019).

Their best setting on FSDnoisy18k is eps = 0.15 ± 0.05 (68.1 ± 0.8%). They state that values above 0.15 did not improve
accuracy but do not list them, so 0.2 and 0.3 are assumptions. Their three-level and per-class variants need
unpublished noise estimates: to run those, set `smoothing.class_eps`.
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
    for eps in (0.1, 0.15, 0.2, 0.3):
        yield {"name": f"eps_{eps}", "smoothing.eps": eps}
    for eps, delta in itertools.product((0.1, 0.15), (0.025, 0.05)):
        yield {"name": f"eps_{eps}_delta_{delta}", "smoothing.eps": eps, "smoothing.delta": delta}
    for eps in (0.1, 0.15):
        yield {"name": f"eps_{eps}_patch_prior", "smoothing.eps": eps, "smoothing.prior": "patches"}
