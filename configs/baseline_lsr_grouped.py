"""The baseline CNN with grouped label smoothing: eps is 0.1 for low-noise classes and 0.2 for the others.

Fonseca et al. (2019) report 68.1 ± 0.8% on FSDnoisy18k.
"""

from ml_collections import ConfigDict

from noisy_sed.config import train_defaults


def get_config() -> ConfigDict:
    config = train_defaults()
    config.model.name = "baseline"
    config.smoothing.eps = 0.15
    config.smoothing.delta = 0.05
    return config
