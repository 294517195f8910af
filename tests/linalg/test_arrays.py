import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from noisy_sed.linalg import arrays


@given(st.integers(1, 300), st.integers(1, 30), st.booleans())
def test_nearest_neighbours_match_full_sort(reference_count, neighbour_count, has_ties):
    points = np.random.default_rng(reference_count).normal(size=(reference_count + 5, 3)).round(0 if has_ties else 9)
    distances = cdist(points[:5], points[5:])
    neighbours = arrays.find_nearest_neighbours(points[:5], points[5:], neighbour_count)
    np.testing.assert_allclose(np.take_along_axis(distances, neighbours, 1), np.sort(distances)[:, :neighbour_count])
    assert all(len(set(row)) == len(row) for row in neighbours)
