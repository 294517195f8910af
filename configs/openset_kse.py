"""The system of Behravan, Kinnunen and Hautamäki (2016), and every baseline that they compare it with.

KSE selects the out-of-set class from the unlabelled set, and an SVM classifies. They report a cost of about 26 on
NIST's 2015 i-vectors.
"""

from ml_collections import ConfigDict

from noisy_sed.config import openset_defaults


def get_config() -> ConfigDict:
    config = openset_defaults()
    config.selection.share = 0.23  # NIST's prior; Behravan et al. do not state the selected fraction
    return config
