from types import SimpleNamespace

import jax
import numpy as np
import pytest

from noisy_sed.methods.base import Batch
from noisy_sed.methods.discarding import Discarding
from tests.training.helpers import create_config


@pytest.mark.parametrize(
    ("verified_indices", "partner_weight", "expected_discarded_indices"),
    [
        ([], None, [3, 4, 5]),
        ([0, 4, 5], None, [3]),
        (range(6), None, []),
        ([0], 0.0, [4, 5]),
        ([0], 0.2, [3, 4]),  # clip 0 is the partner of clip 5
    ],
)
def test_examples_with_verified_clip_are_never_discarded(verified_indices, partner_weight, expected_discarded_indices):
    method = Discarding("discard", create_config({"discard.threshold": "percentile", "discard.percentile": 50.0}))
    method.prepare(SimpleNamespace(verified_mask=np.isin(range(6), verified_indices)))
    batch = Batch(None, None, None, np.arange(6), np.full(6, 1 - (partner_weight or 0)))
    if partner_weight is not None:
        batch = batch._replace(partner=Batch(None, None, None, np.arange(6)[::-1], np.full(6, partner_weight)))
    keep_mask = jax.jit(method.select_examples)(np.arange(6.0), batch, method.get_hyperparameters({}))
    assert np.flatnonzero(~keep_mask).tolist() == expected_discarded_indices
