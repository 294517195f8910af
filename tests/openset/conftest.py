import pytest

from noisy_sed.openset.protocol import generate_synthetic_sets
from noisy_sed.openset.registry import DETECTORS


@pytest.fixture(scope="session")
def splits():
    """Train, dev and test sets: 5 classes of 40 vectors, in 12 dimensions."""
    return generate_synthetic_sets(class_count=5, class_size=40, unlabelled_count=150, dimensions=12, separation=5)


@pytest.fixture
def isolated_registry(monkeypatch):
    """Discards the test's detector registrations afterwards."""
    monkeypatch.setattr(DETECTORS, "_entries", dict(DETECTORS._entries))
