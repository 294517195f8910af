"""DenSE with the Lq loss.

Fonseca et al. (2019) report 69.2 ± 0.8% on FSDnoisy18k.
"""

from ml_collections import ConfigDict

from noisy_sed.config import train_defaults


def get_config() -> ConfigDict:
    config = train_defaults()
    config.model.name = "dense"
    config.loss.name = "lq"
    config.loss.q = 0.7
    return config
