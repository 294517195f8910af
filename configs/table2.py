"""Table 2 of Fonseca et al. (2019): Lq, discarding and pruning on both CNNs, with 7 seeds.

`paper` is the published accuracy on FSDnoisy18k, with the half-width of its 95% confidence interval.
"""

from collections.abc import Iterator

from ml_collections import ConfigDict

from noisy_sed.config import train_defaults


def get_config() -> ConfigDict:
    config = train_defaults()
    config.seeds = tuple(range(7))
    return config


def sweep() -> Iterator[dict]:
    lq = {"loss.name": "lq", "loss.q": 0.5}
    discard = {"discard.threshold": "percentile", "discard.percentile": 93.0, "discard.start_epoch": 25}
    prune = {"prune.threshold": "percentile", "prune.percentile": 98.5, "prune.start_epoch": 20}
    yield {"name": "baseline_cce", "paper": (66.5, 0.6)}
    yield {"name": "baseline_lq", **lq, "paper": (68.4, 0.5)}
    yield {"name": "baseline_lq_discard", **lq, **discard, "paper": (68.8, 0.9)}
    yield {"name": "baseline_lq_prune", **lq, **prune, "paper": (69.0, 0.6)}

    lq = {"model.name": "dense", "loss.name": "lq", "loss.q": 0.7}
    discard = {"discard.threshold": "max", "discard.m": 0.93, "discard.start_epoch": 10}
    prune = {"prune.threshold": "percentile", "prune.percentile": 97.0, "prune.start_epoch": 15}
    yield {"name": "dense_cce", "model.name": "dense", "paper": (67.9, 0.7)}
    yield {"name": "dense_lq", **lq, "paper": (69.2, 0.8)}
    yield {"name": "dense_lq_discard", **lq, **discard, "paper": (69.8, 0.7)}
    yield {"name": "dense_lq_prune", **lq, **prune, "paper": (70.2, 0.5)}
