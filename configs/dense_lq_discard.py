"""DenSE with Lq, discarding patches whose loss exceeds 0.93 times the batch maximum after 10 epochs.

Fonseca et al. (2019) report 69.8 ± 0.7% on FSDnoisy18k.
"""

from ml_collections import ConfigDict

from noisy_sed.config import train_defaults


def get_config() -> ConfigDict:
    config = train_defaults()
    config.model.name = "dense"
    config.loss.name = "lq"
    config.loss.q = 0.7
    config.discard.threshold = "max"
    config.discard.m = 0.93
    config.discard.start_epoch = 10
    return config
