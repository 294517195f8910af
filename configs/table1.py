"""Table 1 of Fonseca et al. (2019): label smoothing and mixup on the baseline CNN, with 7 seeds.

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
    yield {"name": "cce", "paper": (66.5, 0.6)}
    yield {"name": "lsr_0.1", "smoothing.eps": 0.1, "paper": (66.8, 1.0)}
    yield {"name": "lsr_0.15", "smoothing.eps": 0.15, "paper": (67.1, 1.1)}
    yield {"name": "lsr_0.15_grouped", "smoothing.eps": 0.15, "smoothing.delta": 0.05, "paper": (68.1, 0.8)}
    yield {"name": "mixup_0.1", "mixup.alpha": 0.1, "paper": (67.1, 0.8)}
    yield {"name": "mixup_0.2", "mixup.alpha": 0.2, "paper": (66.6, 0.7)}
    yield {"name": "mixup_0.3_warmup", "mixup.alpha": 0.3, "mixup.warmup_epochs": 10, "paper": (68.4, 0.5)}
