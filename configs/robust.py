"""The recommended config for noisy labels. It needs no tuning, and is not from either reproduced publication.

It fits its front end to the training clips, estimates each clip's label posterior from the other clips, and trains on
that posterior. docs/robust.md describes the method.
"""

from ml_collections import ConfigDict

from noisy_sed.config import train_defaults

_FITTED_KEYS = (
    "features.normalise_level",
    "features.remove_clicks",
    "features.loudness_exponent",
    "frontend.sample_rate_hz",
    "frontend.low_hz",
    "frontend.window_samples",
    "frontend.fft_samples",
    "frontend.hop_samples",
    "frontend.bands",
    "patches.frames",
    "patches.hop_frames",
    "augment.gain_db",
    "augment.shift_bands",
)


def get_config() -> ConfigDict:
    config = train_defaults()
    config.seeds = (0, 1, 2)
    config.data.validation_share = 0.1
    config.features.name = "multi_resolution"
    config.frontend.window = "hann"
    config.frontend.power_floor = 1e-6
    config.update_from_flattened_dict(dict.fromkeys(_FITTED_KEYS, "auto"))
    config.model.name = "compact"
    config.train.batch_size = 32
    config.train.learning_rate = 5e-3
    config.train.weight_decay = 0.1
    config.train.schedule = "cosine"
    config.train.max_epochs = 30
    config.crops.per_clip = 4
    config.crops.balance = 0.5
    config.relabel.rounds = 1
    config.predict.pooling = "loudness"
    config.predict.kernel_share = 0.6
    return config
