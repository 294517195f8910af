import numpy as np
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import cdist


def compute_within_class_distances(members):
    size = len(members)
    return cdist(members, members)[~np.eye(size, dtype=bool)].reshape(size, size - 1)


def compute_scipy_kse(queries, members, one_sided=False):
    options = {"alternative": "less" if one_sided else "two-sided", "method": "asymp", "axis": 1}
    within_distances = compute_within_class_distances(members)
    return np.array(
        [stats.ks_2samp(row[None], within_distances, **options).statistic.mean() for row in cdist(queries, members)]
    )


@st.composite
def draw_class(draw, min_size=2):
    """Draws queries and members: continuous or on a grid with many ties, and optionally far from the origin."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    size, dimensions = draw(st.integers(min_size, 12)), draw(st.integers(1, 5))
    points = rng.normal(size=(size + 2, dimensions)) * 2
    if grid := draw(st.sampled_from([0, 1, 0.1, 4])):
        points = np.round(points / grid) * grid
    points = points * draw(st.sampled_from([1, 1e-9, 1e9])) + draw(st.sampled_from([0, 1e4]))
    return points[-3:], points[:size]  # the first query is a member
