"""The commands behind the version 1 fixtures, and readers of their outputs.

`generate_version_1.py` calls these functions on the release, and the tests call them on the current code. They use only
the documented interface. Paths are relative to the fixture root, which must be the working directory.
The settings are part of the fixtures: add new scenarios, and do not edit existing ones.
"""

import hashlib
import json
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
from flax.traverse_util import flatten_dict

import noisy_sed
from noisy_sed.config import train_defaults
from noisy_sed.main import main

ARCHIVE_DIRECTORY = Path(__file__).resolve().parent / "version_1"
REFERENCE_LOSSES_PATH = ARCHIVE_DIRECTORY / "reference_losses.json"
CONFIG_DIRECTORY = Path(noisy_sed.__file__).resolve().parents[1] / "configs"

FINISHED_RUNS = ("robust", "paper")
INTERRUPTED_RUNS = ("paper_interrupted", "embeddings_interrupted", "custom_interrupted")
AUDITED_RUNS = (*FINISHED_RUNS, "embeddings_interrupted")  # an audit needs a finished seed
OPENSET_RUNS = ("openset_kse", "openset_best")

BASE_SETTINGS = {
    "data.source": "data/manifest.csv",
    "frontend.sample_rate_hz": 8000,
    "frontend.window_samples": 256,
    "frontend.hop_samples": 128,
    "frontend.fft_samples": 256,
    "frontend.bands": 16,
    "patches.frames": 16,
    "patches.hop_frames": 8,
    "train.batch_size": 16,
    "model.precision": "float32",
    "train.seeds_per_device": 1,
}
# At the default rate, a CNN amplifies rounding differences between devices beyond any useful tolerance.
CNN_LEARNING_RATE = 2e-5
ROBUST_SETTINGS = {"seeds": 0, "train.max_epochs": 6, "data.validation_share": 0.25}
PAPER_SETTINGS = {
    "train.learning_rate": CNN_LEARNING_RATE,
    "train.max_epochs": 6,
    "train.plateau_epochs": 2,
    "smoothing.eps": 0.15,
    "mixup.alpha": 0.3,
    "mixup.warmup_epochs": 1,
    "loss.name": "lq",
    "discard.threshold": "percentile",
    "discard.percentile": 80.0,
    "discard.start_epoch": 1,
    "prune.threshold": "percentile",
    "prune.percentile": 90.0,
    "prune.start_epoch": 2,
    "prune.rounds": 2,
    "prune.every_epochs": 3,
}
EMBEDDING_SETTINGS = {
    "seeds": (0, 1),
    "data.embeddings": "data/embeddings.npy",
    "data.validation_share": 0.25,
    "noise.symmetric": 0.15,
    "noise.out_of_vocabulary": 0.1,
    "relabel.rounds": 3,
    "predict.kernel_share": 0.5,
    "train.batch_size": 6,
    "train.schedule": "cosine",
    "train.max_epochs": 9,
}
CUSTOM_SETTINGS = {"train.max_epochs": 3}

REFERENCE_SETTINGS = {"train.learning_rate": CNN_LEARNING_RATE, "train.max_epochs": 6, "train.plateau_epochs": 2}
REFERENCE_SWEEP = (
    {
        "name": "all_methods",
        "augment.gain_db": 6.0,
        "augment.shift_bands": 2,
        "smoothing.eps": 0.15,
        "smoothing.delta": 0.05,
        "smoothing.low_noise_classes": ("hum", "whistle"),
        "smoothing.prior": "patches",
        "mixup.alpha": 0.3,
        "mixup.warmup_epochs": 1,
        "loss.name": "lq",
        "loss.q": 0.7,
        "discard.threshold": "percentile",
        "discard.percentile": 80.0,
        "discard.start_epoch": 2,
        "discard.q": 0.5,
        "prune.threshold": "percentile",
        "prune.percentile": 90.0,
        "prune.start_epoch": 3,
        "prune.rounds": 2,
        "prune.every_epochs": 2,
        "train.weight_decay": 20.0,  # large enough to change the losses at CNN_LEARNING_RATE
    },
    {"name": "cce"},
    {
        "name": "soft_lq",
        "loss.name": "soft_lq",
        "loss.q": 0.5,
        "mixup.alpha": 0.4,
        "mixup.partners": "inter",
        "discard.threshold": "max",
        "discard.m": 0.9,
        "discard.start_epoch": 1,
        "prune.threshold": "max",
        "prune.m": 0.95,
        "prune.start_epoch": 3,
    },
)
METRIC_NAMES = ("train_loss", "discarded_patches", "pruned_clips", "doubted_clips", "mixup", "learning_rate")

PREDICTION_OPTIONS = {
    "default": {"top_k": 3},
    "best_weights": {"which": "best", "top_k": 2},
    "knn": {"detector": "knn", "false_rejection": 0.3},
    "windows": {"window_s": 0.4, "hop_s": 0.3},
}
PREDICTION_CASES = (
    *((name, option_name) for name in FINISHED_RUNS for option_name in PREDICTION_OPTIONS),
    *(("embeddings_interrupted", option_name) for option_name in ("default", "best_weights", "knn")),
    ("paper_interrupted", "default"),
    ("custom_interrupted", "default"),
)


class CustomModel(nn.Module):
    width: int = 8

    @nn.compact
    def __call__(self, patches, train):
        hidden = nn.Dense(self.width, use_bias=False)(patches.mean((1, 3)))
        embedding = nn.tanh(nn.BatchNorm(use_running_average=not train)(hidden))
        return nn.Dense(4)(nn.Dropout(0.25, deterministic=not train)(embedding)), embedding


def compute_absolute_error(logits, targets):
    return abs(jax.nn.softmax(logits) - targets).sum(-1)


def create_config(settings):
    config = train_defaults()
    config.update_from_flattened_dict(BASE_SETTINGS | settings)
    return config


def run_command(*arguments):
    exit_status = main([str(argument) for argument in arguments])
    assert exit_status == 0, f"{arguments}: expected exit status 0, got {exit_status}"


def train_run(name, run_directory=None):
    """Starts, resumes or reruns the scenario `name` in `run_directory`, by default `runs/NAME`."""
    run_directory = run_directory or f"runs/{name}"
    match name:
        case "robust":
            flags = (f"--config.{key}={value}" for key, value in (BASE_SETTINGS | ROBUST_SETTINGS).items())
            run_command(f"--config={CONFIG_DIRECTORY}/robust.py", f"--workdir={run_directory}", *flags)
        case "paper" | "paper_interrupted":
            noisy_sed.train(create_config(PAPER_SETTINGS), run_directory)
        case "embeddings_interrupted":
            noisy_sed.train(create_config(EMBEDDING_SETTINGS), run_directory)
        case "custom_interrupted":
            config = create_config(CUSTOM_SETTINGS)
            noisy_sed.train(config, run_directory, model=CustomModel(), loss=compute_absolute_error)
        case "openset_kse" | "openset_best":
            keys = ("train", "dev", "test", "dev_key", "test_key")
            flags = (*(f"--config.data.{key}=data/vectors/{key}.csv" for key in keys), "--config.protocol.repeats=2")
            run_command("openset", f"--config={CONFIG_DIRECTORY}/{name}.py", f"--workdir={run_directory}", *flags)
        case _:
            raise ValueError(f"name must be a scenario, got {name!r}")


def load_run(name):
    return noisy_sed.load(f"runs/{name}", model=CustomModel() if name == "custom_interrupted" else None)


def encode_table(table):
    """Returns a DataFrame as `{column: values}`, with its index under "index" and None for missing values."""
    columns = {"index": table.index, **{str(name): table[name] for name in table}}
    return {name: [None if pd.isna(value) else value for value in column.tolist()] for name, column in columns.items()}


def read_csv(path):
    return pd.read_csv(path, encoding="utf-8-sig")


def hash_variables(variables):
    """Returns the shape and SHA-256 of each Flax variable, by path."""
    return {
        path: f"{values.shape} {hashlib.sha256(np.asarray(values).tobytes()).hexdigest()}"
        for path, values in flatten_dict(variables, sep="/").items()
    }


def list_started_seeds(run):
    return sorted(set(run.history.seed))


def sample_weights(run):
    """Returns about 1,000 evenly spaced kernel weights of the seed that started last."""
    variables = flatten_dict(run.parameters(list_started_seeds(run)[-1])["params"])
    kernels = [variables[path] for path in sorted(variables) if path[-1] == "kernel"]
    # A convolution's outer rows may see only padding. Their gradient is then rounding error, which Adam scales up.
    weights = np.concatenate([np.ravel(kernel[len(kernel) // 2] if kernel.ndim == 4 else kernel) for kernel in kernels])
    return weights[:: max(len(weights) // 1000, 1)].tolist()


def read_training_outputs(run):
    """Returns the outputs of a training run that depend on neither the device nor the time."""
    history = run.history.sort_values(["seed", "epoch"], ignore_index=True)
    result_keys = ("seeds", "accuracy", "macro_recall", "per_class_recall", "validation_accuracy")
    outputs = {
        "classes": list(run.classes),
        "clips": encode_table(run.clips.drop(columns="file")),
        "history": encode_table(
            history[["trial", "seed", "epoch", "train_patches", "validation_accuracy", *METRIC_NAMES]]
        ),
        "results": encode_table(run.results.select_dtypes("number").dropna(axis=1, how="all")),
        "results_json": [{key: trial[key] for key in result_keys} for trial in run.results_json["trials"]],
    }
    for seed in list_started_seeds(run):
        outputs[f"seed_{seed}"] = {
            "clip_losses": encode_table(run.clip_losses(seed)),
            "pruned": encode_table(run.pruned(seed).drop(columns="file").sort_index()),
            "discarded": encode_table(run.discarded(seed).drop(columns="file").sort_index()),
        }
    if outputs["results_json"]:
        outputs["probabilities"] = encode_table(run.probabilities())
        outputs["predicted"] = run.predictions().predicted.tolist()
        outputs["embeddings"] = run.embeddings().tolist()
    return outputs


def read_stored_outputs(run):
    """Returns `read_training_outputs`, and the values that are reproducible only by loading."""
    return read_training_outputs(run) | {
        "config": run.config.to_dict(),
        "trials": list(run.trials),
        "parameters": {
            f"{seed} {which}": hash_variables(run.parameters(seed, which))
            for seed in list_started_seeds(run)
            for which in ("last", "best")
        },
    }


def get_prediction_input(run):
    return "data/new.npy" if run.config.data.embeddings else "data/new"


def predict_new_clips(run, option_name):
    return encode_table(run.predict(get_prediction_input(run), **PREDICTION_OPTIONS[option_name]))


def run_predict_command(name):
    run_command("predict", f"runs/{name}", "data/new", "--top-k=2", "--out=predictions.csv")
    return encode_table(read_csv("predictions.csv"))


def embed_new_clips(run):
    timeline = run.timeline("data/new/long.wav")
    return {"embeddings": run.embed("data/new").tolist(), "timeline": timeline.probabilities.tolist()}


def compute_audit(run):
    # Rounding decides the order of rows with equal scores.
    return {"audit": encode_table(run.audit().sort_index()), "noise_rates": encode_table(run.noise_rates())}


def apply_audit(name):
    """Runs `audit --apply` on `audits/NAME`, and returns the files that it writes."""
    output_directory = Path("audits", name)
    run_command("audit", f"runs/{name}", f"--out={output_directory}", "--apply")
    cleaned = read_csv(output_directory / "cleaned.csv")
    cleaned["path"] = [Path(path).name for path in cleaned.path]  # the prefix depends on the fixture root
    outputs = {
        "audit": encode_table(read_csv(output_directory / "audit.csv").set_index("path").sort_index()),
        "cleaned": encode_table(cleaned),
        "duplicates": encode_table(read_csv(output_directory / "duplicates.csv")),
    }
    if (output_directory / "cleaned.npy").exists():
        outputs["embeddings"] = np.load(output_directory / "cleaned.npy").tolist()
    return outputs


def read_vectors(split):
    """Returns the vectors `[vector_count, 6]` of the open-set split "train", "dev" or "test"."""
    return read_csv(f"data/vectors/{split}.csv").filter(regex=r"^x\d").to_numpy()


def evaluate_estimator(estimator, method_names):
    """Returns the output of each named method on the test vectors. `left_out_scores` takes no vectors."""
    vectors = read_vectors("test")
    return {
        name: np.asarray(getattr(estimator, name)(*([] if name == "left_out_scores" else [vectors]))).tolist()
        for name in method_names
    }


def read_openset_outputs(run):
    return {
        **{name: encode_table(getattr(run, name)) for name in ("results", "dev_scores", "det")},
        "system": evaluate_estimator(run.system, ("predict", "score_samples")),
    }


def run_label_command(name):
    run_command("label", f"runs/{name}", "data/vectors/test.csv", f"--out={name}.csv")
    return encode_table(read_csv(f"{name}.csv"))


def train_reference_sweep(**changes):
    """Trains `REFERENCE_SWEEP` with `changes`, and returns `{trial: {metric: [value of each epoch]}}`."""
    noisy_sed.train(create_config(REFERENCE_SETTINGS | changes), "runs/reference", sweep=REFERENCE_SWEEP)
    history = noisy_sed.load("runs/reference").history.sort_values("epoch")
    return {trial: {name: rows[name].tolist() for name in METRIC_NAMES} for trial, rows in history.groupby("trial")}


def list_dense_variables():
    """Returns the shape of each variable of DenSE, by path. Its checkpoint is too large for a fixture."""
    model, patches = noisy_sed.models.DenSE(num_classes=4), np.zeros((1, 16, 16, 1), np.float32)
    variables = jax.eval_shape(lambda: model.init(jax.random.key(0), patches, train=False))
    return {path: list(values.shape) for path, values in flatten_dict(variables, sep="/").items()}


def read_expected(name):
    return json.loads(Path("expected", f"{name}.json").read_text())
