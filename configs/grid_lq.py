"""The grid search over q, from section 4.3 of Fonseca et al. (2019).

Their best values are 0.5 for the baseline and 0.7 for DenSE. They do not list their grid, so this one is an assumption.
"""

from collections.abc import Iterator

from ml_collections import ConfigDict

from noisy_sed.config import train_defaults


def get_config() -> ConfigDict:
    config = train_defaults()
    config.seeds = tuple(range(7))
    return config


def sweep() -> Iterator[dict]:
    for model in ("baseline", "dense"):
        yield {"name": f"{model}_cce", "model.name": model}
        for q in (0.3, 0.5, 0.7, 0.9):
            yield {"name": f"{model}_q_{q}", "model.name": model, "loss.name": "lq", "loss.q": q}
