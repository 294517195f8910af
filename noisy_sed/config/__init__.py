"""Config defaults, files and sweeps. A config file calls one of these functions and changes a few keys."""

from ml_collections import ConfigDict


def train_defaults() -> ConfigDict:
    """Returns the keys of `train`, set to the baseline of Fonseca et al. (2019) on the demo data.

    It includes the keys of every method and loss that has been registered so far.
    """
    from noisy_sed.config.train import create_schema

    return create_schema().create_config()


def openset_defaults() -> ConfigDict:
    """Returns the keys of the `openset` command, set to their defaults."""
    from noisy_sed.config.openset import create_schema

    return create_schema().create_config()
