"""The baseline CNN with mixup after a warm-up of 10 epochs.

Fonseca et al. (2019) report 68.4 ± 0.5% on FSDnoisy18k.
"""

from ml_collections import ConfigDict

from noisy_sed.config import train_defaults


def get_config() -> ConfigDict:
    config = train_defaults()
    config.model.name = "baseline"
    config.mixup.alpha = 0.3
    config.mixup.warmup_epochs = 10
    return config
