"""The baseline CNN with the Lq loss.

Fonseca et al. (2019) report 68.4 ± 0.5% on FSDnoisy18k.
"""

from ml_collections import ConfigDict

from noisy_sed.config import train_defaults


def get_config() -> ConfigDict:
    config = train_defaults()
    config.model.name = "baseline"
    config.loss.name = "lq"
    config.loss.q = 0.5
    return config
