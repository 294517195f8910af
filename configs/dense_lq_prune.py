"""DenSE with Lq, pruning the 3% of clips with the highest loss after 15 epochs.

Fonseca et al. (2019) report 70.2 ± 0.5% on FSDnoisy18k.
"""

from ml_collections import ConfigDict

from noisy_sed.config import train_defaults


def get_config() -> ConfigDict:
    config = train_defaults()
    config.model.name = "dense"
    config.loss.name = "lq"
    config.loss.q = 0.7
    config.prune.threshold = "percentile"
    config.prune.percentile = 97.0
    config.prune.start_epoch = 15
    return config
