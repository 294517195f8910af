import numpy as np
from numpy.testing import assert_array_equal
from scipy import stats

from noisy_sed.data.sampling import shuffle_into_batches
from noisy_sed.methods.mixing import Mixup
from tests.training.helpers import create_config


def plan_mixup_epoch(partners):
    rng, config = np.random.default_rng([0, 0]), create_config({"mixup.alpha": 0.4, "mixup.partners": partners})
    return Mixup("mixup", config).plan_epoch(shuffle_into_batches(np.arange(4000), 16, rng), rng)


def test_intra_partners_are_from_same_batch_and_inter_partners_from_another():
    assert all(set(examples) == set(partners) for examples, partners in plan_mixup_epoch("intra").patch_indices)
    assert not any(set(examples) & set(partners) for examples, partners in plan_mixup_epoch("inter").patch_indices)


def test_example_weights_are_beta_distributed_and_partners_get_the_remainder():
    weights = plan_mixup_epoch("intra").weights
    assert stats.kstest(weights[:, 0].ravel(), stats.beta(0.4, 0.4).cdf).pvalue > 0.01
    assert_array_equal(weights[:, 1], 1 - weights[:, 0])


def test_zero_alpha_disables_mixup_and_leaves_weights_of_one():
    assert not Mixup("mixup", create_config({"mixup.alpha": 0.0})).is_active(epoch=0)
    assert_array_equal(shuffle_into_batches(np.arange(64), 16, np.random.default_rng(0)).weights, 1)
