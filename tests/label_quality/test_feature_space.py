import numpy as np
from sklearn.preprocessing import normalize

from noisy_sed.label_quality.feature_space import FeatureNormaliser


def test_hashing_of_wide_vectors_preserves_cosine_similarity():
    vectors = np.float32(np.random.default_rng(0).normal(size=(8, 3)) @ np.random.default_rng(1).normal(size=(3, 5000)))
    hashed = FeatureNormaliser.fit(vectors).transform(vectors)
    unhashed = normalize((vectors - vectors.mean(0)) / vectors.std(0))
    assert hashed.shape == (8, 2048)
    np.testing.assert_allclose(hashed @ hashed.T, unhashed @ unhashed.T, atol=0.1)
