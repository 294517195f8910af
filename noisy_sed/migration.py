"""Reads the files of earlier format versions as the current one. Files are converted in memory, never on disk.

Each file carries its own version, since resuming an old run adds new files beside the old ones.
"""

import importlib.resources
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from noisy_sed.errors import InputError

FORMAT_VERSION = 2

_VERSION_1_OUTPUT_KEYS = {
    "error_probabilities": "doubts",
    "alternative_classes": "rivals",
    "alternative_probabilities": "rival_shares",
    "calibration_error_probabilities": "calibration_doubts",
    "descriptor_scale": "descriptor_spread",
    "embedding_scale": "embedding_spread",
    "uses_model_embeddings": "embedding_weight",
    "kernel_vectors": "members",
    "kernel_weights": "member_weights",
}
_VERSION_1_OUTPUT_DEFAULTS = {
    "has_normalised_descriptors": np.array(False),
    "neighbour_mask": np.zeros(0, bool),
    "calibration_weight_exponent": np.array(2),
    "out_of_fold_classes": np.zeros(0, int),
}


def get_format_version(path: object, content: dict[str, Any]) -> int:
    """Returns the version of the `content` of `path`, and raises an `InputError` if it is newer than this package."""
    if (version := content.get("format_version", 1)) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, but this noisy_sed reads up to {FORMAT_VERSION}. Upgrade noisy_sed."
        )
    return version


def migrate_trial_record(path: object, record: dict[str, Any]) -> dict[str, Any]:
    """Returns the content `record` of the trial.json at `path`, updated in place to the current version."""
    if get_format_version(path, record) == 1:
        defaults_file = importlib.resources.files("noisy_sed") / "version_1_defaults.json"
        record["defaults"] = json.loads(defaults_file.read_bytes())
        record["fitted"] = {}
        record["config"]["model"]["init_scale"] = record["defaults"]["train_defaults"]["model.init_scale"] = 1.0
        record["custom"].update(registered_model=None, feature_extractor=None, methods=[])
    return record


def migrate_checkpoint(path: object, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Returns the content `checkpoint` of `path` in the current layout."""
    if get_format_version(path, checkpoint) > 1:
        return checkpoint
    state, clips = checkpoint["state"], checkpoint["clips"]
    posterior_keys = "error_probabilities", "alternative_classes", "alternative_probabilities"

    def migrate_epoch(steps: dict[str, Any]) -> dict[str, Any]:
        timings = {"train_seconds": steps["seconds"], "compile_seconds": steps["compile_seconds"]}
        return {"losses": steps["losses"], "keep_mask": steps["kept"], **timings}

    return {
        "train_state": {"variables": state["variables"], "optimiser_state": {"adam": state["adam"]}, "clip_states": {}},
        "best_variables": checkpoint["best"],
        "standardisation": checkpoint["scale"],
        "schedule_state": checkpoint["progress"],
        "history": checkpoint["history"],
        "clip_statistics": {
            "losses": clips["losses"],
            "loss_sums": clips["loss_sums"],
            "weight_sums": clips["weights"],
        },
        "current_epoch": migrate_epoch(checkpoint["steps"]),
        "previous_epoch": migrate_epoch(checkpoint["last_steps"]),
        "method_states": {
            "relabel": {key: clips[_VERSION_1_OUTPUT_KEYS[key]] for key in posterior_keys},
            "discard": {"discarded_patches": clips["discarded"], "seen_patches": clips["offered"]},
            "prune": {"pruned_after": clips["pruned_after"], "loss": clips["pruning_loss"]},
        },
    }


def read_output(arrays: Mapping[str, np.ndarray], key: str) -> np.ndarray:
    """Returns the array `key` of an outputs.npz with `arrays`, which version 1 may have named otherwise or lacked."""
    if key in arrays:
        return arrays[key]
    return _VERSION_1_OUTPUT_DEFAULTS[key] if key in _VERSION_1_OUTPUT_DEFAULTS else arrays[_VERSION_1_OUTPUT_KEYS[key]]


def describe_version_1_loss(loss: Callable[..., Any], batch_size: int, class_count: int) -> str:
    """Returns the text that a version 1 trial.json stores as the fingerprint of a custom `loss`."""
    import jax

    logits = np.sin(np.arange(batch_size * class_count, dtype=np.float32)).reshape(batch_size, class_count)
    mean = np.mean(jax.jit(loss)(logits, jax.nn.one_hot(np.arange(batch_size) % class_count, class_count)))
    return f"a function that gives {mean:.4g} on fixed inputs"
