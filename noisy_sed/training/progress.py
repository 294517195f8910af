"""The text of training's progress messages and of its final summary."""

from pathlib import Path
from typing import Any

import jax

from noisy_sed.config.sweeps import DEFAULT_TRIAL_NAME
from noisy_sed.data.sources import demo
from noisy_sed.runs.results import Results
from noisy_sed.runs.results_table import describe_cross_validation, format_clip_interval, format_results
from noisy_sed.training.state import SeedState
from noisy_sed.training.trainer import Trainer

_MIN_VALIDATION_CLIPS = 10
_MAX_INTERVAL_WIDTH = 70  # in points, as for two or three groups
_DEMO_HINT = """This data is synthetic: it shows that training works, and says nothing about real audio.
  For the paper's data (a 9.5 GB download), add --config.data.source=fsdnoisy18k
  For your own, add --config.data.source=DIRECTORY (one subdirectory per class) or MANIFEST.csv"""


def format_devices(seed_count: int) -> str:
    """Returns the line that reports `seed_count` pending seeds and the devices."""
    hosts = f" on {jax.process_count()} hosts" * (jax.process_count() > 1)
    return f"Seeds to train: {seed_count}. Devices: {jax.device_count()} {jax.local_devices()[0].device_kind}{hosts}"


def format_model(trainer: Trainer) -> str:
    """Returns the line that reports the model, slots and feature location of `trainer`."""
    name = type(trainer.evaluator.classifier.module).__name__
    location = "streamed to" if trainer.loader.is_streamed else "resident on"
    return f"Model: {name}, {trainer.sharding.slot_count} at a time; features {location} the device"


def format_epoch(seed: SeedState) -> str:
    """Returns the line that reports the last epoch of `seed`, with the non-zero metrics of its methods."""
    row = seed.history[-1]
    fields = [
        str(seed.spec),
        f"epoch {row['epoch']:3}",
        f"loss {row['train_loss']:.3f}",
        f"validation {row['validation_accuracy']:5.1f}%",
        f"learning rate {row['learning_rate']:.1e}",
        f"{row['train_patches'] / row['train_seconds']:,.0f} patches/s",
    ]
    keys = [key for method in seed.enabled_methods.values() for key in method.metric_defaults if row[key]]
    return "  ".join(fields + [key if row[key] is True else f"{key} {row[key]:g}" for key in keys])


def format_summary(results: Results, run_directory: Path) -> str:
    """Returns the accuracy, or the table of a sweep, for the `results` of `run_directory`."""
    trials = results["trials"]
    footer = [*[_DEMO_HINT] * (results["data"] == demo.NAME), f"Run: {run_directory}"]
    if [trial["name"] for trial in trials] != [DEFAULT_TRIAL_NAME]:
        return "\n".join([format_results(results), *footer])
    (trial,) = trials
    lines = [_format_accuracy(trial), describe_cross_validation(trial)]
    if trial["split"] == "validation":
        lines.append("The data has no test split, so accuracy is against labels that may be wrong.")
    return "\n".join([*filter(None, lines), f"Data: {results['data']}", *footer])


def _format_accuracy(trial: dict[str, Any]) -> str:
    accuracy, clip_count = trial["accuracy"], trial["clips"]
    low, high = accuracy["clip_interval"]
    if describe_cross_validation(trial) and (clip_count < _MIN_VALIDATION_CLIPS or high - low > _MAX_INTERVAL_WIDTH):
        return f"The validation split is too small to measure the network: {clip_count} of the clips."
    details = f"95% interval {format_clip_interval(accuracy)}"
    if accuracy["ci95"] is not None:
        details += (
            f"; +/- {accuracy['ci95']:.1f} over {len(trial['seeds'])} seeds; ensemble {accuracy['ensemble']:.1f}%"
        )
    return f"{trial['split'].capitalize()} accuracy: {accuracy['mean']:.1f}% on {clip_count:,} clips ({details})"
