"""What a resume takes from the run directory, and which changes it rejects."""

import dataclasses
import json
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from noisy_sed.configs import robust
from numpy.testing import assert_allclose

import noisy_sed
from noisy_sed.config import train
from noisy_sed.config.builders import DatasetBuilder
from noisy_sed.data import splits
from noisy_sed.errors import InputError
from noisy_sed.main import main
from noisy_sed.methods import cce_loss, lq_loss
from noisy_sed.runs.fingerprints import fingerprint_loss, is_same_loss


class LinearModel(nn.Module):
    @nn.compact
    def __call__(self, patches, train):
        return nn.Dense(3)(patches.mean((1, 3))), patches.mean((1, 3))


def create_clipped_loss(bound):
    return lambda logits, targets: jnp.minimum(cce_loss(logits, targets), bound)


def create_weighted_loss(last_weight):
    weights = np.float32([1] * 199 + [last_weight])
    return lambda logits, targets: cce_loss(logits, targets) * (targets @ weights)


@pytest.mark.parametrize(
    ("create_loss", "constants"),
    [
        (lambda q: lambda logits, targets: lq_loss(logits, targets, q), (0.7, 0.70001)),
        (create_clipped_loss, (100.0, 200.0)),  # no fixed input reaches either bound
        (lambda factor: lambda *args: jnp.where(args[0].max(1) > 20, factor, 1.0) * cce_loss(*args) * 2.0, (1.0, 2.0)),
        (create_weighted_loss, (1.0, 2.0)),  # nor the last class
        (lambda power: lambda logits, targets: ((jax.nn.softmax(logits) - targets) ** power).sum(1), (2, 4)),
    ],
)
def test_losses_that_differ_in_one_constant_have_different_fingerprints(create_loss, constants):
    first, same, other = (fingerprint_loss(create_loss(constants[index]), 16, 200) for index in (0, 0, 1))
    assert is_same_loss(json.loads(json.dumps(first)), same)
    assert not is_same_loss(first, other)


def test_renamed_loss_has_same_fingerprint():
    def first_name(logits, targets):
        return lq_loss(logits, targets, 0.5)

    renamed = jax.jit(lambda logits, targets: lq_loss(logits, targets, 0.5))
    assert is_same_loss(fingerprint_loss(jax.jit(first_name), 16, 3), fingerprint_loss(renamed, 16, 3))


def test_fingerprint_of_another_jax_version_is_compared_by_values():
    current = fingerprint_loss(cce_loss, 16, 3)
    assert is_same_loss(current | {"jax": "0.1", "program": "other"}, current)
    assert not is_same_loss(fingerprint_loss(create_clipped_loss(2.0), 16, 3) | {"jax": "0.1"}, current)


def test_resume_rejects_loss_with_another_constant(tiny_config, tmp_path):
    noisy_sed.train(tiny_config(), tmp_path, LinearModel(), create_clipped_loss(100.0))
    noisy_sed.train(tiny_config(), tmp_path, LinearModel(), create_clipped_loss(100.0))
    for loss in (create_clipped_loss(200.0), None):
        with pytest.raises(InputError, match="loss was"):
            noisy_sed.train(tiny_config(), tmp_path, LinearModel(), loss)


@pytest.mark.parametrize(
    ("arguments", "row"),
    [
        ({"loss": cce_loss}, {"loss.name": "lq"}),
        ({"loss": cce_loss}, {"loss.q": 0.3}),
        ({"model": LinearModel()}, {"model.name": "dense"}),
    ],
)
def test_argument_that_overrides_swept_key_raises_input_error(tiny_config, tmp_path, arguments, row):
    with pytest.raises(InputError, match=f"sets {min(row)}, which the argument {min(arguments)}= would override"):
        noisy_sed.train(tiny_config(), tmp_path / "run", sweep=[{"name": "first"}, row], **arguments)
    assert not (tmp_path / "run").exists()


def test_resume_keeps_stored_value_of_changed_default(tiny_config, tiny_flags, tmp_path, monkeypatch, capsys):
    noisy_sed.train(tiny_config({"seeds": (0,)}), tmp_path, LinearModel())
    setting = dataclasses.replace(train._CORE_SETTINGS["train.learning_rate"], default=0.5)
    monkeypatch.setitem(train._CORE_SETTINGS, "train.learning_rate", setting)
    for seeds in ((0, 1), (0, 1, 2)):  # the first resume rewrites trial.json
        noisy_sed.train(tiny_config({"seeds": seeds}), tmp_path, LinearModel())
    run = noisy_sed.load(tmp_path)
    assert run.history.query("epoch == 1").learning_rate.tolist() == [1e-3] * 3
    assert run.config.train.learning_rate == 1e-3
    with pytest.raises(InputError, match=r"learning_rate was 0\.001, and is now 0\.2"):
        noisy_sed.train(tiny_config({"train.learning_rate": 0.2}), tmp_path, LinearModel())
    assert main([*tiny_flags, "--config.train.learning_rate=0.5", f"--workdir={tmp_path}"]) == 1
    assert "learning_rate was 0.001, and is now 0.5" in capsys.readouterr().err


def test_resume_keeps_stored_value_of_retuned_recipe(tiny_config, tmp_path, monkeypatch):
    stored_rate = robust.get_config().train.learning_rate
    noisy_sed.train(tiny_config({"train.learning_rate": stored_rate}), tmp_path, LinearModel())
    retuned = robust.get_config()
    retuned.train.learning_rate = 0.5
    monkeypatch.setattr(robust, "get_config", lambda: retuned)
    noisy_sed.train(tiny_config({"train.learning_rate": 0.5, "seeds": (0, 1)}), tmp_path, LinearModel())
    assert noisy_sed.load(tmp_path).history.query("epoch == 1").learning_rate.tolist() == [stored_rate] * 2


@pytest.mark.parametrize("noise", [{}, {"noise.symmetric": 0.2, "noise.out_of_vocabulary": 0.1}])
def test_resume_and_added_trial_keep_stored_splits_and_labels(
    tiny_config, tone_manifest_path, write_tone, tmp_path, monkeypatch, noise
):
    for index in range(8):
        write_tone(tmp_path / f"other/{index}.wav", 2000, seed=index)
    settings = noise | ({"noise.source": str(tmp_path / "other")} if noise else {})
    noisy_sed.train(tiny_config(settings), tmp_path / "run", LinearModel())
    columns = ["label", "split", *["true_label"] * bool(noise)]
    stored_clips = noisy_sed.load(tmp_path / "run").clips[columns]

    monkeypatch.setattr(splits, "_SPLIT_SEED", 1)
    manifest_path = shutil.copytree(tone_manifest_path.parent, tmp_path / "moved") / tone_manifest_path.name
    config = tiny_config(settings | {"data.source": str(manifest_path)})
    noisy_sed.train(config, tmp_path / "new", LinearModel())
    assert not noisy_sed.load(tmp_path / "new").clips[columns].equals(stored_clips)
    added_row = {"name": "added", "train.max_epochs": 1, "patches.hop_frames": 4}
    for sweep in ([added_row], [{}, added_row]):
        noisy_sed.train(config, tmp_path / "run", LinearModel(), sweep=sweep)
    for name in ("main", "added"):
        assert noisy_sed.load(tmp_path / "run").trial(name).clips[columns].equals(stored_clips)

    lines = manifest_path.read_text().splitlines()
    edits = {
        "label": [line.replace("low/5.wav,low", "low/5.wav,high") for line in lines],
        "added row": [*lines, f"{tmp_path}/other/0.wav,low,test"],
        "added class": [*lines, *(f"{tmp_path}/other/{index}.wav,new,train" for index in range(4))],
        "order": [lines[0], *reversed(lines[1:])],
        "groups": [lines[0] + ",group", *(f"{line},{line.split(',')[2]}{len(line)}" for line in lines[1:])],
    }
    for edited_lines in edits.values():
        manifest_path.write_text("\n".join(edited_lines))
        with pytest.raises(InputError, match="was run with other data"):
            noisy_sed.train(config, tmp_path / "run", LinearModel())


def test_stored_draw_that_lost_unreadable_replacement_is_restored(tiny_config, write_tone, tmp_path):
    for index in range(12):
        write_tone(tmp_path / f"other/{index}.wav", 2000, seed=index)
    (tmp_path / "other/unreadable.wav").write_text("not audio")
    settings = {"noise.out_of_vocabulary": 0.2, "noise.source": str(tmp_path / "other"), "data.skip_unreadable": True}
    builder = DatasetBuilder(tiny_config(settings))
    records = builder.build_dataset(builder.assign_clips()).records
    assert (len(records), sum(record.true_label == "" for record in records)) == (54, 8)
    records.remove(next(record for record in records if record.true_label == ""))  # as format version 1 did
    assert builder.build_dataset(builder.assign_clips([records])).records == records


def test_orbax_export_reproduces_prediction(tiny_config, tone_manifest_path, tmp_path):
    import orbax.checkpoint as ocp

    noisy_sed.train(tiny_config({"train.max_epochs": 1}), tmp_path)
    timeline = noisy_sed.load(tmp_path).timeline(tone_manifest_path.parent / "low/17.wav")
    variables = ocp.StandardCheckpointer().restore(tmp_path / "trials/main/seed_0/orbax")
    statistics = variables["standardisation"]
    inputs = (timeline.log_mel[None, :16] - statistics["mean"]) / statistics["std"]
    logits, _ = noisy_sed.models.Baseline(3).apply(variables, inputs[..., None], train=False)
    assert_allclose(jax.nn.log_softmax(logits)[0], np.log(timeline.probabilities[0]), atol=1e-3)
