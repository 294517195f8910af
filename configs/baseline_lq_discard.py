"""The baseline CNN with Lq, discarding the 5 highest-loss patches of each batch after 25 epochs.

Fonseca et al. (2019) report 68.8 ± 0.9% on FSDnoisy18k.
"""

from ml_collections import ConfigDict

from noisy_sed.config import train_defaults


def get_config() -> ConfigDict:
    config = train_defaults()
    config.model.name = "baseline"
    config.loss.name = "lq"
    config.loss.q = 0.5
    config.discard.threshold = "percentile"
    config.discard.percentile = 93.0
    config.discard.start_epoch = 25
    return config
