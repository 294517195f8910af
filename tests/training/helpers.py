"""Models, settings and readers for the tests of training, execution and methods."""

import csv
import json
import shutil
import string
from types import SimpleNamespace

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from noisy_sed.config import train_defaults
from noisy_sed.config.builders import create_classifier
from noisy_sed.features.base import FeatureSpec
from noisy_sed.methods import METHODS
from noisy_sed.models.classifier import Standardisation
from noisy_sed.tasks import SingleLabelTask
from noisy_sed.training.step import Hyperparameters, StepBuilder

PAPER_METHOD_SETTINGS = {
    "loss.name": "lq",
    "smoothing.eps": 0.1,
    "mixup.alpha": 0.3,
    "mixup.warmup_epochs": 2,
    "discard.threshold": "percentile",
    "discard.start_epoch": 3,
    "discard.q": 0.5,
    "prune.threshold": "percentile",
    "prune.percentile": 50.0,
    "prune.start_epoch": 4,
    "prune.rounds": 3,
    "prune.every_epochs": 1,
    "train.plateau_epochs": 1,
    "train.max_epochs": 8,
}
# Steps compiled for different slot counts round differently. At the default rate, one ReLU that changes sign as a
# result makes the losses diverge.
LOW_LEARNING_RATE = 2e-5

EXTRACTOR = SimpleNamespace(spec=FeatureSpec(8, 0.02, np.int16, 1 / 2048, is_log_power=True), patch_frames=16)
FRAMES = np.random.default_rng(0).integers(-4096, 4096, (200, 8), np.int16)
STANDARDISATION = Standardisation(np.full(8, 0.5, np.float32), np.full(8, 2, np.float32))


class CustomModel(nn.Module):
    """A user's model, which compiles much faster than the built-in ones."""

    class_count: int = 3

    @nn.compact
    def __call__(self, patches, train):
        embedding = nn.relu(nn.Dense(32)(jnp.concatenate([patches.mean(1), patches.std(1)], 1)[..., 0]))
        return nn.Dense(self.class_count)(nn.Dropout(0.1, deterministic=not train)(embedding)), embedding


class LinearModel(nn.Module):
    """Batch normalisation and one dense layer, on each band's mean."""

    @nn.compact
    def __call__(self, patches, train):
        embedding = nn.BatchNorm(not train, momentum=0.9)(patches[..., 0].mean(1))
        return nn.Dense(3)(embedding), embedding


def create_config(changes):
    """Returns the default config with `changes`, by dotted key."""
    config = train_defaults()
    config.update_from_flattened_dict(changes)
    return config


def create_mock_dataset(labels, low_noise_classes=()):
    """Returns what smoothing reads of a data set with one training patch per clip, and classes "a", "b" and so on."""
    labels = np.asarray(labels)
    class_count, clip_indices = labels.max() + 1, np.arange(len(labels))
    return SimpleNamespace(
        source=SimpleNamespace(low_noise_classes=low_noise_classes),
        task=SingleLabelTask(string.ascii_lowercase[:class_count]),
        class_count=class_count,
        labels=labels,
        patches=SimpleNamespace(clip_indices=clip_indices),
        find_regular_patches=lambda split: clip_indices,
    )


def create_step_builder(model, losses, method_names=()):
    """Returns the step of `model`, a module or a built-in name, on 3 classes and the features of `EXTRACTOR`."""
    changes, module = ({"model.name": model, "model.init_scale": 1.0}, None) if isinstance(model, str) else ({}, model)
    classifier = create_classifier(create_config(changes), 3, EXTRACTOR, module)
    methods = {name: method_class for name, method_class in METHODS.items() if name in method_names}
    return StepBuilder(classifier, SingleLabelTask("abc"), losses, methods)


def create_hyperparameters(method_values, loss_index=0, **loss_settings):
    """Returns hyperparameters with a learning rate of 0.01 and an l2 of 0.1. All of `method_values` are active."""
    is_active = dict.fromkeys(method_values, np.True_)
    return Hyperparameters(0, 0.01, 0.0, 0.1, loss_index, loss_settings, method_values, is_active)


def read_metric(run_directory, *keys):
    """Returns each row's value of one key in `metrics.jsonl`, or its list of values of several `keys`."""
    rows = [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]
    return [row[keys[0]] if len(keys) == 1 else [row[key] for key in keys] for row in rows]


def read_csv_rows(path):
    """Returns one dict per row of the CSV file at `path`."""
    with path.open() as file:
        return list(csv.DictReader(file))


def copy_dataset(manifest_path, directory):
    """Copies the manifest at `manifest_path` and its clips to `directory`, and returns the new manifest's path."""
    return shutil.copytree(manifest_path.parent, directory) / manifest_path.name
