"""Components that are registered from outside the package, starting with the examples of docs/extending.md."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import noisy_sed
from noisy_sed import Setting, features, methods, models
from noisy_sed.config.builders import DatasetBuilder
from noisy_sed.errors import InputError, NoisySedError
from noisy_sed.features.spectrogram import LogMelExtractor
from noisy_sed.main import main
from noisy_sed.methods import registry

pytestmark = pytest.mark.usefixtures("isolated_registries")

PAGE = Path(__file__).parents[1] / "docs/extending.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
SMALL_MODEL = {"model.name": "perceptron", "train.learning_rate": 0.03}


@pytest.fixture
def examples():
    namespace = {"__name__": "example"}
    exec("\n".join(EXAMPLES), namespace)
    return namespace


def read_losses(run_directory, trial="main"):
    return noisy_sed.load(run_directory).history.query("trial == @trial").train_loss.to_numpy()


def test_config_file_adds_method_in_under_40_lines(tiny_flags, tmp_path):
    assert len(EXAMPLES[0].splitlines()) < 40
    (tmp_path / "adaptive.py").write_text(EXAMPLES[0])
    assert main([*tiny_flags, f"--config={tmp_path}/adaptive.py", f"--workdir={tmp_path}/sweep"]) == 0
    assert main([*tiny_flags, f"--workdir={tmp_path}/plain"]) == 0
    run = noisy_sed.load(tmp_path / "sweep")
    assert run.trials == ["cce", "adaptive.rate=0.02"]
    assert (run.history.compile_seconds > 0).sum() == 1
    disabled, enabled = (read_losses(run.path, name) for name in run.trials)
    assert_allclose(disabled[0], read_losses(tmp_path / "plain")[0], rtol=1e-3)
    assert abs(enabled - disabled).min() > 1e-3
    for name, expected_change in zip(run.trials, (False, True), strict=True):
        trial = run.trial(name)
        targets = trial.stored_trial.read_checkpoint().train_state["clip_states"]["adaptive"]["targets"]
        assert_allclose(targets.sum(1), 1, atol=1e-5)
        assert_array_equal(targets.max(1) < 1, (trial.clips.split == "train") & expected_change)


def test_method_with_clip_state_resumes_exactly(examples, tiny_config, tmp_path):
    config = tiny_config(SMALL_MODEL | {"adaptive.rate": 0.2})
    noisy_sed.train(config, tmp_path / "first")
    seed_directory = shutil.copytree(tmp_path / "first", tmp_path / "resumed") / "trials/main/seed_0"
    for name in ("outputs.npz", "checkpoints/epoch_3.msgpack"):
        (seed_directory / name).unlink()
    noisy_sed.train(config, tmp_path / "resumed")
    first, resumed = (noisy_sed.load(tmp_path / name).stored_trial.read_checkpoint() for name in ("first", "resumed"))
    jax.tree.map(assert_array_equal, first.train_state, resumed.train_state)


def test_resume_without_registered_method_raises_input_error(examples, tiny_config, tmp_path):
    noisy_sed.train(tiny_config(SMALL_MODEL | {"adaptive.rate": 0.2}), tmp_path)
    del methods.METHODS._entries["adaptive"]
    assert noisy_sed.load(tmp_path).config.adaptive.rate == 0.2
    with pytest.raises(InputError, match=r"methods was \['adaptive'\], and is now \[\]"):
        noisy_sed.train(tiny_config(SMALL_MODEL), tmp_path)


def test_host_hooks_start_at_stage_epoch_and_report_metrics_and_tables(examples, tiny_config, tmp_path):
    class FirstClassOnly(methods.Method):
        settings = {"factor": Setting(1.0)}
        metric_defaults = {"excluded_clips": 0}

        def is_enabled(self):
            return self.options.factor != 1

        def get_stage_epochs(self):
            return (2,)

        def init_state(self, clip_count):
            return {"excluded": np.zeros(clip_count, bool)}

        def begin_epoch(self, state, context):
            return {"excluded": self.dataset.labels > 0}

        def get_clip_mask(self, state):
            return ~state["excluded"]

        def compute_metrics(self, state, keep_mask):
            return {"excluded_clips": state["excluded"].sum()}

        @staticmethod
        def get_clip_tables(state):
            return {"excluded": methods.ClipTable(np.flatnonzero(state["excluded"]), {})}

        @staticmethod
        def transform_losses(losses, logits, batch, values):
            return values["factor"] * losses

    config = tiny_config(SMALL_MODEL)  # created before the registration
    methods.register_method("first_class", FirstClassOnly)
    noisy_sed.train(config, tmp_path, sweep=[{"name": "off"}, {"name": "on", "first_class.factor": 0.0}])
    run = noisy_sed.load(tmp_path).trial("on")
    assert run.history.excluded_clips.tolist() == [0, 0, 0, 0, 0, 36]
    assert_array_equal(read_losses(tmp_path, "on"), [*read_losses(tmp_path, "off")[:2], 0])
    assert set(run.clips[run.clip_losses()[3].notna()].query("split == 'train'").label) == {"high"}
    expected_paths = run.clips.query("label != 'high'").path.tolist()
    assert run.clip_table("first_class", "excluded").path.tolist() == expected_paths
    assert pd.read_csv(tmp_path / "trials/on/seed_0/excluded.csv").path.tolist() == expected_paths


def test_registered_loss_has_config_keys_and_shares_compilation_with_builtin_losses(examples, tiny_config, tmp_path):
    methods.register_loss("scaled", lambda *args, factor: factor * methods.cce_loss(*args), {"factor": Setting(1.0)})
    rows = [{"name": "cce"}, {"name": "scaled", "loss.name": "scaled", "loss.scaled.factor": 3.0}]
    rows.append({"name": "focal", "loss.name": "focal"})
    noisy_sed.train(tiny_config(SMALL_MODEL | {"model.l2": 0.0}), tmp_path, sweep=rows)
    # Adam is invariant to the scale of the loss.
    assert_allclose(read_losses(tmp_path, "scaled"), 3 * read_losses(tmp_path, "cce"), rtol=0.02)
    assert read_losses(tmp_path, "focal")[0] < read_losses(tmp_path, "cce")[0]
    assert (noisy_sed.load(tmp_path).history.compile_seconds > 0).sum() == 1


def test_registered_source_extractor_and_model_train_and_predict_in_new_process(
    examples, tiny_flags, write_tone, tmp_path
):
    for index in range(20):
        name, hz = [("low", 300), ("high", 3000)][index % 2]
        write_tone(tmp_path / f"sounds/{name}_{index}.wav", hz, seconds=0.1 + index / 40, seed=index)
    (tmp_path / "components.py").write_text("\n".join(EXAMPLES))
    keys = SMALL_MODEL | {"data.source": f"prefixed:{tmp_path}/sounds", "features.name": "spectrum"}
    assert (
        main([*tiny_flags, *(f"--config.{key}={value}" for key, value in keys.items()), f"--workdir={tmp_path}/run"])
        == 0
    )
    command = [sys.executable, "-m", "noisy_sed.main", "predict", f"{tmp_path}/run", f"{tmp_path}/sounds"]
    command.append(f"--out={tmp_path}/labels.csv")
    unregistered = subprocess.run(command, capture_output=True, text=True)
    assert unregistered.returncode == 1
    assert re.search("Unknown feature extractor 'spectrum'.*--config", unregistered.stderr)
    subprocess.run([*command, f"--config={tmp_path}/components.py"], check=True)
    table, run = pd.read_csv(tmp_path / "labels.csv"), noisy_sed.load(tmp_path / "run")
    assert table.label.tolist() == [Path(path).stem.split("_")[0] for path in table.path]
    assert_allclose(table.probability, run.predictions().probability, atol=1e-4)
    assert len(run.audit()) == 20

    examples["Spectrum"].cache_key = "spectrum 2"
    with pytest.raises(InputError, match="trained with spectrum 1, not with spectrum 2"):
        noisy_sed.load(tmp_path / "run").predict(tmp_path / "sounds")


def test_extractor_of_one_vector_per_clip_trains_head_on_audio(tiny_config, tone_manifest_path, tmp_path):
    class MeanSpectrum(features.FeatureExtractor):
        spec, cache_key = features.FeatureSpec(size=9), "mean spectrum"

        def transform_waveform(self, waveform):
            return abs(np.fft.rfft(waveform[:1600].reshape(-1, 16))).mean(0)

    features.register_feature_extractor("mean_spectrum", MeanSpectrum)
    config = tiny_config({"features.name": "mean_spectrum", "train.learning_rate": 0.03, "augment.gain_db": 6.0})
    assert noisy_sed.train(config, tmp_path)["trials"][0]["accuracy"]["mean"] == 100
    run = noisy_sed.load(tmp_path)
    assert run.parameters()["params"]["hidden"]["kernel"].shape == (9, 64)
    assert set(run.predict(tone_manifest_path.parent / "low", window_s=0.3).label) == {"low"}


@pytest.mark.parametrize(
    ("values", "message"),
    [(np.ones((4, 3)), r"\[frame_count, 2\], got \[4, 3\]"), (np.full((4, 2), np.nan), "NaN or infinite")],
)
def test_invalid_features_raise_input_error_with_clip_path(tiny_config, tmp_path, values, message):
    class Invalid(features.FeatureExtractor):
        spec, cache_key = features.FeatureSpec(size=2, frame_s=0.1), "invalid"

        def transform_waveform(self, waveform):
            return values

    features.register_feature_extractor("invalid", Invalid)
    with pytest.raises(InputError, match=rf"low/0\.wav: .*{message}"):
        noisy_sed.train(tiny_config({"features.name": "invalid"}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"transform_loss": staticmethod(lambda losses, *_: losses)}, "Did you mean transform_losses"),
        ({"transform_batch": staticmethod(lambda _, batch, __: batch._replace(weights=0))}, "use transform_losses"),
        (
            {"transform_batch": staticmethod(lambda _, batch, __: batch._replace(targets=batch.targets[0]))},
            r"targets to have the shape \(16, 3\), got \(3,\)",
        ),
        ({"init_clip_state": lambda *_: {"weights": np.ones(3)}}, r"54 rows, got shape \(3,\)"),
        ({"begin_epoch": lambda *_: None}, "begin_epoch to return a dict, got None"),
        ({"get_clip_mask": lambda *_: np.arange(54)}, "to be boolean"),
        ({"get_clip_mask": lambda *_: np.zeros(54, bool)}, "leaves no training clip in epoch 1"),
    ],
)
def test_invalid_hook_raises_error_that_names_cause(examples, tiny_config, tmp_path, hooks, message):
    attributes = {"settings": {"rate": Setting(1.0)}, "is_enabled": lambda _: True}
    with pytest.raises(NoisySedError, match=message):
        methods.register_method("invalid", type("Invalid", (methods.Method,), attributes | hooks))
        noisy_sed.train(tiny_config(SMALL_MODEL), tmp_path)


def test_resume_rejects_edited_default_of_registered_loss(examples, tiny_config, tmp_path):
    noisy_sed.train(tiny_config(SMALL_MODEL | {"loss.name": "focal"}), tmp_path)
    methods.register_loss("focal", examples["focal_loss"], {"gamma": Setting(5.0)})
    with pytest.raises(InputError, match=r"gamma was 2\.0, and is now 5\.0"):
        noisy_sed.train(tiny_config(SMALL_MODEL | {"loss.name": "focal"}), tmp_path)


def test_subclass_with_inherited_cache_key_has_separate_cache(tiny_config):
    class Negated(LogMelExtractor):
        def extract_features(self, clip):
            clip_features = super().extract_features(clip)
            return clip_features._replace(values=-clip_features.values)

    features.register_feature_extractor("negated", Negated)
    negated, plain = (
        DatasetBuilder(tiny_config({"features.name": name})).build_dataset() for name in ("negated", "log_mel")
    )
    assert_array_equal(negated.features.arrays[0], -plain.features.arrays[0])


def test_every_core_config_section_is_reserved():
    assert set(noisy_sed.config.train_defaults()) == {*registry.RESERVED_NAMES, *methods.METHODS}


def test_invalid_registrations_raise_input_error(examples):
    class Stateful(examples["AdaptiveTargets"]):
        def transform_losses(self, losses, logits, batch, values):
            return self.options.rate * losses

    with pytest.raises(InputError, match="transform_losses must be a staticmethod"):
        methods.register_method("stateful", Stateful)
    with pytest.raises(InputError, match="must implement is_enabled"):
        methods.register_method("abstract", methods.Method)
    with pytest.raises(InputError, match="a built-in method has that name"):
        methods.register_method("mixup", examples["AdaptiveTargets"])
    with pytest.raises(InputError, match=r"config\.train is reserved"):
        methods.register_method("train", examples["AdaptiveTargets"])
    with pytest.raises(InputError, match=r"numeric default for mine\.gamma"):
        methods.register_loss("mine", jnp.add, {"gamma": 2.0})
    with pytest.raises(InputError, match="Flax module class"):
        models.register_model("instance", examples["Perceptron"](3))
