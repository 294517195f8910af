from types import SimpleNamespace

import numpy as np
import pytest

import noisy_sed
from noisy_sed import process
from noisy_sed.data.sources import demo
from noisy_sed.methods.base import EpochContext
from noisy_sed.methods.pruning import Pruning, prune_by_lq_loss
from tests.training.helpers import create_config, create_mock_dataset, read_csv_rows


def test_pruning_ranks_clips_whose_lq_loss_has_saturated():
    logits = np.float32([[0, margin] for margin in (-5, 0, 40, 70, 50, 60)])
    keep_mask, losses = prune_by_lq_loss(logits, np.zeros(6, int), np.arange(6), np.ones(6, bool), 0.7, 1.0, 60.0)
    assert len(set(losses[2:].tolist())) == 1
    assert keep_mask.tolist() == [True, True, True, False, True, False]


@pytest.mark.parametrize(
    ("verified_indices", "expected_pruned_indices"), [([], [3, 4, 5]), ([0, 4, 5], [3]), (range(6), [])]
)
def test_pruning_exempts_verified_clips_and_takes_percentile_of_others(verified_indices, expected_pruned_indices):
    dataset = create_mock_dataset([0, 0, 0, 0, 0, 0, 1])
    dataset.splits, dataset.verified_mask = np.array(["train"] * 6 + ["test"]), np.isin(range(7), verified_indices)
    method = Pruning("prune", create_config({"prune.threshold": "percentile", "prune.percentile": 50.0}))
    method.prepare(dataset)
    outputs = SimpleNamespace(logits=np.float32([[0, index] for index in range(7)]))  # the loss rises with the index
    state = method.begin_epoch(method.init_state(7), EpochContext(15, lambda patch_indices: outputs))
    assert np.flatnonzero(~method.get_clip_mask(state)).tolist() == expected_pruned_indices


def test_pruning_and_discarding_reject_mislabelled_demo_clips(tmp_path):
    config = create_config(
        {
            "frontend.hop_samples": 2756,
            "frontend.bands": 24,
            "patches.frames": 32,
            "train.max_epochs": 12,
            "loss.name": "lq",
            "discard.threshold": "percentile",
            "discard.start_epoch": 8,
            "prune.threshold": "percentile",
            "prune.start_epoch": 10,
            "prune.percentile": 90.0,
        }
    )
    results = noisy_sed.train(config, tmp_path)
    assert "synthetic" in results["data"]
    assert results["trials"][0]["accuracy"]["mean"] >= 70
    truth_rows = read_csv_rows(demo.get_demo_directory(process.get_cache_directory()) / "truth.csv")
    is_mislabelled = {row["path"]: row["kind"] != "clean" for row in truth_rows}
    pruned_rows = read_csv_rows(tmp_path / "trials/main/seed_0/pruned.csv")
    discarded_rows = read_csv_rows(tmp_path / "trials/main/seed_0/discarded.csv")
    patch_counts = [int(row["discarded_patches"]) for row in discarded_rows]
    # Random selection would give the noise rate of the training split, 0.29.
    assert np.mean([is_mislabelled[row["path"]] for row in pruned_rows]) > 0.8
    assert np.average([is_mislabelled[row["path"]] for row in discarded_rows], weights=patch_counts) > 0.8
