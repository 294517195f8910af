"""The baseline CNN with mixup.

Fonseca et al. (2019) report 67.1 ± 0.8% on FSDnoisy18k.
"""

from ml_collections import ConfigDict

from noisy_sed.config import train_defaults


def get_config() -> ConfigDict:
    config = train_defaults()
    config.model.name = "baseline"
    config.mixup.alpha = 0.1
    return config
