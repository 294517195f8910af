import logging

import numpy as np
import pandas as pd
import pytest

import noisy_sed
from noisy_sed.config.builders import DatasetBuilder
from noisy_sed.data import inferred_groups

RECORDINGS = np.arange(100) // 5


@pytest.fixture
def create_config(tiny_config, tmp_path):
    """Five takes of each of 20 recordings, with labels that are unrelated to the embeddings."""

    def write_inputs(changes=None, test_scale=1, **columns):
        rng = np.random.default_rng(0)
        vectors = rng.normal(size=(20, 64))[RECORDINGS] + 0.2 * rng.normal(size=(100, 64))
        vectors[np.asarray(columns.get("split", "train")) == "test"] *= test_scale
        paths = [f"{index}.wav" for index in range(100)]
        np.savez(tmp_path / "takes.npz", embeddings=vectors, paths=paths)
        pd.DataFrame({"path": paths, "label": RECORDINGS % 2, **columns}).to_csv(tmp_path / "takes.csv", index=False)
        inputs = {"data.source": str(tmp_path / "takes.csv"), "data.embeddings": str(tmp_path / "takes.npz")}
        return tiny_config(inputs | {"data.infer_groups": True} | (changes or {}))

    return write_inputs


def assign_clips(config):
    return pd.DataFrame(DatasetBuilder(config).assign_clips().clips)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_takes_stay_in_one_split_only_with_inference(create_config, is_enabled):
    clips = assign_clips(create_config({"data.infer_groups": is_enabled}))
    assert (clips.groupby(RECORDINGS).split.nunique().max() == 1) == is_enabled
    assert clips.group.tolist() == clips.path.tolist()
    assert clips.query("split == 'validation'").label.nunique() == 2


def test_given_groups_are_not_merged_even_if_they_have_one_clip(create_config):
    clips = assign_clips(create_config(group=[f"given {index}" if index < 50 else "" for index in range(100)]))
    assert (clips.inferred_group != "").tolist() == [False] * 50 + [True] * 50


def test_test_clips_do_not_influence_groups(create_config):
    splits = np.where(np.arange(100) % 5 == 0, "test", "train")
    first, second = (assign_clips(create_config(split=splits, test_scale=scale)) for scale in (1, -30))
    assert (first.inferred_group == "").tolist() == (splits == "test").tolist()
    assert first[["inferred_group", "split"]].equals(second[["inferred_group", "split"]])


def test_run_reports_chance_accuracy_and_resumes_with_stored_groups(create_config, tmp_path, monkeypatch, caplog):
    with caplog.at_level(logging.INFO, "noisy_sed"):
        (trial,) = noisy_sed.train(create_config(), tmp_path / "run")["trials"]
    assert "similar clips" in caplog.text
    low, high = trial["cross_validation"]["clip_interval"]
    assert low < 50 < high < 90
    assert trial["cross_validation"]["clips"] == 100
    groups = noisy_sed.load(tmp_path / "run").stored_trial.groups
    assert pd.Series(groups).groupby(RECORDINGS).nunique().max() == 1

    monkeypatch.setattr(inferred_groups, "infer_groups", lambda vectors, labels: np.arange(len(labels)))
    assert noisy_sed.train(create_config({"seeds": (0, 1)}), tmp_path / "run")["trials"][0]["seeds"] == [0, 1]
    assert noisy_sed.load(tmp_path / "run").stored_trial.groups.tolist() == groups.tolist()


def test_trials_with_other_front_ends_have_one_validation_split(tiny_config, tmp_path, monkeypatch):
    def group_randomly(vectors, labels):
        return np.random.default_rng(vectors.view(np.uint8).sum()).permutation(len(labels)) // 2

    monkeypatch.setattr(inferred_groups, "infer_groups", group_randomly)
    sweep = [{"name": f"up_to_{hz}", "frontend.high_hz": float(hz)} for hz in (3500, 4000)]
    config = tiny_config({"data.infer_groups": True, "train.max_epochs": 1})
    (first,), (second,) = (
        noisy_sed.train(config, tmp_path / str(index), sweep=sweep, trial=index)["trials"] for index in (0, 1)
    )
    assert first["clips_digest"] == second["clips_digest"]


def test_pure_tones_keep_every_class_in_both_splits(tiny_config):
    clips = assign_clips(tiny_config({"data.infer_groups": True}))
    counts = pd.crosstab(clips.label, clips.split)
    assert counts.validation.min() >= 1
    assert counts.train.min() >= 10


def test_demo_has_no_inferred_groups(tiny_config):
    assert set(assign_clips(tiny_config({"data.infer_groups": True, "data.source": "demo"})).inferred_group) == {""}
