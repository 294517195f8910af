"""Feature extractors and their cache."""

from noisy_sed.features.base import FEATURE_EXTRACTORS, FeatureExtractor, FeatureSpec, register_feature_extractor

__all__ = ["FEATURE_EXTRACTORS", "FeatureExtractor", "FeatureSpec", "register_feature_extractor"]
