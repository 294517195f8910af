"""DenSE with cross-entropy.

Fonseca et al. (2019) report 67.9 ± 0.7% on FSDnoisy18k.
"""

from ml_collections import ConfigDict

from noisy_sed.config import train_defaults


def get_config() -> ConfigDict:
    config = train_defaults()
    config.model.name = "dense"
    return config
