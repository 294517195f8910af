"""Training from scratch reproduces the release's per-epoch metrics, except with label correction."""

import json

from tests.compatibility import scenarios
from tests.compatibility.assertions import assert_matches

RELEASED_DEFAULTS = {"frontend.power_floor": 2.22e-16, "model.init_scale": 1.0}  # as in the changelog


def test_every_method_reproduces_reference_metrics(writable_fixtures):
    expected = json.loads(scenarios.REFERENCE_LOSSES_PATH.read_text())
    assert set(expected) == {row["name"] for row in scenarios.REFERENCE_SWEEP}
    assert [name for name, values in expected["all_methods"].items() if not any(values)] == ["doubted_clips"]
    assert_matches(scenarios.train_reference_sweep(**RELEASED_DEFAULTS), expected, tolerance=1e-4)
