"""The baseline CNN with uniform label smoothing.

Fonseca et al. (2019) report 67.1 ± 1.1% on FSDnoisy18k.
"""

from ml_collections import ConfigDict

from noisy_sed.config import train_defaults


def get_config() -> ConfigDict:
    config = train_defaults()
    config.model.name = "baseline"
    config.smoothing.eps = 0.15
    return config
