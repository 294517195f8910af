"""The baseline CNN with Lq, pruning the 1.5% of clips with the highest loss after 20 epochs.

Fonseca et al. (2019) report 69.0 ± 0.6% on FSDnoisy18k.
"""

from ml_collections import ConfigDict

from noisy_sed.config import train_defaults


def get_config() -> ConfigDict:
    config = train_defaults()
    config.model.name = "baseline"
    config.loss.name = "lq"
    config.loss.q = 0.5
    config.prune.threshold = "percentile"
    config.prune.percentile = 98.5
    config.prune.start_epoch = 20
    return config
