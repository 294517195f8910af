"""The config keys of `train` and `prepare`. Each method and loss adds its own."""

from collections.abc import Container, Iterator
from typing import Any

from ml_collections import ConfigDict

from noisy_sed import limits
from noisy_sed.data.sources.manifest.columns import ROLES
from noisy_sed.errors import InputError
from noisy_sed.features.base import DEFAULT_LOUDNESS_EXPONENT, FEATURE_EXTRACTORS
from noisy_sed.methods.losses import LOSSES
from noisy_sed.methods.registry import METHODS, create_methods
from noisy_sed.models.registry import MODELS
from noisy_sed.settings import AUTO, Schema, Setting

_MIN_RATE_HZ, _MAX_RATE_HZ = limits.FEATURE_RATE_RANGE_HZ
_RATE_BOUNDS: dict[str, Any] = {"at_least": 0, "below": 1}
_CORE_SETTINGS = {
    "seeds": Setting((0,), "One model is trained per seed", at_least=0, below=2**31),
    "data.source": Setting("demo", "`demo`, `fsdnoisy18k`, `tfds:NAME`, a directory or a manifest"),
    **{
        f"data.columns.{role}": Setting(
            AUTO,
            f"The name of a manifest's `{role}` column" + ("" if role in ("path", "label") else "; empty for none"),
        )
        for role in ROLES
    },
    "data.audio_directory": Setting("", "Where a manifest's audio is; by default it is found from the manifest"),
    "data.embeddings": Setting("", "A .npy or .npz file with one vector per clip, used instead of audio"),
    "data.cache_dir": Setting("", "For downloads and the feature store; by default the user's cache directory"),
    "data.skip_unreadable": Setting(False, "Train without unreadable clips, and list them"),
    "data.subset": Setting("noisy", "The subset of FSDnoisy18k", ("noisy", "clean", "noisy_small", "all")),
    "data.validation_share": Setting(0.15, "The fraction drawn if the data has no validation split", above=0, below=1),
    "data.infer_groups": Setting(True, "Group the similar clips that have no group, so that they stay in one split"),
    "data.device_gb": Setting(
        None, "Larger features are streamed; by default half the device memory, 2 on CPU", at_least=0, value_type=float
    ),
    "noise.symmetric": Setting(0.0, "Fraction of labels changed to any other class", **_RATE_BOUNDS),
    "noise.pair": Setting(0.0, "Fraction of labels changed to the next class, in sorted order", **_RATE_BOUNDS),
    "noise.out_of_vocabulary": Setting(0.0, "Fraction of clips replaced by out-of-vocabulary clips", **_RATE_BOUNDS),
    "noise.source": Setting("", "A directory or manifest of such clips; by default those of left-out classes"),
    "noise.left_out_classes": Setting((), "By default as few classes as that fraction needs", value_type=str),
    "noise.seed": Setting(0, "Seed of the noise, which is the same for every training seed", at_least=0, below=2**31),
    "features.name": Setting("log_mel", "The feature extractor, for audio", FEATURE_EXTRACTORS),
    "features.normalise_level": Setting(True, "Scale each clip to a peak of 1", allows_auto=True),
    "features.remove_clicks": Setting(False, "Interpolate over isolated clicks", allows_auto=True),
    "features.loudness_exponent": Setting(
        DEFAULT_LOUDNESS_EXPONENT,
        "A frame's or patch's weight is its peak power to this exponent",
        at_least=0,
        at_most=1,
        allows_auto=True,
    ),
    "frontend.sample_rate_hz": Setting(
        44100, "Audio is resampled to this rate", at_least=_MIN_RATE_HZ, at_most=_MAX_RATE_HZ, allows_auto=True
    ),
    "frontend.window_samples": Setting(1764, "Length of the window", at_least=16, at_most=65536, allows_auto=True),
    "frontend.window": Setting("hamming", "The window function", ("hamming", "hann")),
    "frontend.hop_samples": Setting(882, "From one frame to the next", at_least=1, at_most=65536, allows_auto=True),
    "frontend.fft_samples": Setting(2048, "Length of the FFT", at_least=16, at_most=65536, allows_auto=True),
    "frontend.bands": Setting(96, "Number of mel bands", at_least=4, at_most=1024, allows_auto=True),
    "frontend.low_hz": Setting(0.0, "Lower edge of the lowest band", at_least=0, allows_auto=True),
    "frontend.high_hz": Setting(
        None, "Upper edge of the highest band; by default half the rate", above=0, value_type=float
    ),
    "frontend.power_floor": Setting(
        AUTO,
        "Added before the logarithm; `auto` is 1e-6, or 2.22e-16 on FSDnoisy18k",
        at_least=2.22e-16,
        at_most=1e-5,
        value_type=float,
        allows_auto=True,
    ),
    "patches.frames": Setting(100, "Length of the model's input", at_least=16, at_most=10000, allows_auto=True),
    "patches.hop_frames": Setting(50, "From one patch of a clip to the next", at_least=1, allows_auto=True),
    "crops.per_clip": Setting(0, "Random crops per clip and epoch; 0 uses the fixed patches", at_least=0, at_most=1000),
    "crops.balance": Setting(0.0, "From 0, uniform over clips, to 1, uniform over classes", at_least=0, at_most=1),
    "model.name": Setting("baseline", "The network. On embeddings, a built-in one is replaced by `head`", MODELS),
    "model.precision": Setting("auto", "`auto` is bfloat16, or float32 on CPU", ("auto", "float32", "bfloat16")),
    "model.init_scale": Setting(
        AUTO,
        "Factor on the initial kernels of `baseline`; `auto` is 0.2, or 1 on FSDnoisy18k",
        above=0,
        value_type=float,
        allows_auto=True,
    ),
    "model.l2": Setting(1e-3, "Weight of the L2 penalty on the last dense layers", at_least=0),
    "train.batch_size": Setting(64, "Patches per step", at_least=1, at_most=65536),
    "train.learning_rate": Setting(1e-3, "Initial learning rate of Adam", above=0),
    "train.weight_decay": Setting(0.0, "Decoupled weight decay, as in AdamW", at_least=0),
    "train.schedule": Setting("plateau", "`cosine` runs to `max_epochs` and ignores validation", ("plateau", "cosine")),
    "train.max_epochs": Setting(100, "Maximum number of epochs", at_least=1),
    "train.plateau_epochs": Setting(5, "Halve the learning rate after this many without improvement", at_least=1),
    "train.stop_epochs": Setting(15, "Stop after this many without a gain of `stop_gain`", at_least=1),
    "train.stop_gain": Setting(0.001, "In validation accuracy, as a fraction", at_least=0, below=1),
    "train.seeds_per_device": Setting(
        None, "Seeds trained at once; by default up to 8 on a GPU, else 1", at_least=1, at_most=1024, value_type=int
    ),
    "checkpoint.every_epochs": Setting(1, "Epochs between checkpoints", at_least=1),
    "checkpoint.every_seconds": Setting(300.0, "Maximum time between checkpoints, also within an epoch", above=0),
    "predict.pooling": Setting("mean", "The weighting of a clip's patches", ("mean", "loudness")),
    "predict.kernel_share": Setting(0.0, "Weight of the kernel classifier in a prediction", at_least=0, at_most=1),
    "loss.name": Setting("cce", "`soft_lq` is Lq for soft targets", LOSSES),
}


def create_schema() -> Schema:
    """Returns the core keys, and those of every registered loss and method."""
    settings = _CORE_SETTINGS | _list_loss_settings()
    for name, method_class in METHODS.items():
        settings |= {f"{name}.{key}": setting for key, setting in method_class.settings.items()}
    return Schema("train", settings)


def list_builtin_defaults() -> dict[str, Any]:
    """Returns the defaults by dotted key, without those of a user's methods and losses."""
    prefixes = [f"{name}." for name in METHODS if name not in METHODS.builtin_names]
    prefixes += [f"loss.{name}." for name in LOSSES if name not in LOSSES.builtin_names]
    return {key: value for key, value in create_schema().defaults.items() if not key.startswith(tuple(prefixes))}


def validate_config(config: ConfigDict) -> None:
    """Raises an `InputError` if a key of `config`, or a combination of keys, is invalid."""
    create_schema().validate_config(config)
    if message := next(_find_config_errors(config), None):
        raise InputError(message)


def find_ineffective_settings(config: ConfigDict, fitted_keys: Container[str] = ()) -> Iterator[str]:
    """Yields a warning for each key of `config` that is changed from its default, but has no effect.

    It skips the `fitted_keys`, which the user did not set.
    """
    requirements = _find_unmet_requirements(config)
    effective_keys = {f"loss.{key}" for key in LOSSES[config.loss.name].settings}
    for name, method in create_methods(config).items():
        switch_key, *other_keys = (f"{name}.{key}" for key in method.settings)
        requirements |= dict.fromkeys([] if method.is_enabled() else other_keys, f"config.{switch_key}")
        requirements |= {f"{name}.{key}": requirement for key, requirement in method.find_unmet_requirements().items()}
        if not method.is_enabled():
            continue
        effective_keys.update(method.get_used_loss_keys())
        if (start_epoch := min(method.get_stage_epochs(), default=0)) >= (max_epochs := config.train.max_epochs):
            yield f"config.{name} starts after epoch {start_epoch}, but training stops at {max_epochs} epochs."
    unused_keys = (key for key in _list_loss_settings() if key not in effective_keys)
    requirements |= dict.fromkeys(unused_keys, "a config.loss.name that uses it")
    defaults = create_schema().defaults
    for key, requirement in requirements.items():
        if config[key] not in (defaults[key], AUTO) and key not in fitted_keys:
            yield f"config.{key} has no effect without {requirement}."


def _list_loss_settings() -> dict[str, Setting]:
    return {f"loss.{key}": setting for loss in LOSSES.values() for key, setting in loss.settings.items()}


def _find_config_errors(config: ConfigDict) -> Iterator[str]:
    frontend, noise = config.frontend, config.noise
    nyquist_hz = (_MAX_RATE_HZ if frontend.sample_rate_hz == AUTO else frontend.sample_rate_hz) / 2
    high_hz = frontend.high_hz or nyquist_hz
    if not 0 < len(config.seeds) == len(set(config.seeds)):
        yield f"config.seeds must have at least one seed, and none twice, got {config.seeds}."
    if not config.data.source:
        yield "config.data.source is empty."
    if (total_rate := noise.symmetric + noise.pair + noise.out_of_vocabulary) >= 1:
        yield f"config.noise.symmetric, pair and out_of_vocabulary must sum to less than 1, got {total_rate:g}."
    if noise.source and config.data.embeddings:
        yield "config.noise.source has no embeddings: use config.noise.left_out_classes with config.data.embeddings."
    if AUTO not in (frontend.window_samples, frontend.fft_samples) and frontend.window_samples > frontend.fft_samples:
        yield (
            f"config.frontend.window_samples must be at most frontend.fft_samples, {frontend.fft_samples}, "
            f"got {frontend.window_samples}."
        )
    if high_hz > nyquist_hz:
        yield f"config.frontend.high_hz must be at most half the sample rate, {nyquist_hz:g}, got {high_hz:g}."
    if frontend.low_hz != AUTO and frontend.low_hz >= high_hz:
        yield f"config.frontend.low_hz must be below frontend.high_hz, {high_hz:g}, got {frontend.low_hz:g}."
    for method in create_methods(config).values():
        yield from method.find_config_errors()


def _find_unmet_requirements(config: ConfigDict) -> dict[str, str]:
    requirements = {}
    if not config.noise.out_of_vocabulary:
        requirements["noise.source"] = "config.noise.out_of_vocabulary"
    if not config.crops.per_clip:
        requirements["crops.balance"] = "config.crops.per_clip"
    if config.model.name == "compact" and not config.data.embeddings:
        requirements["model.l2"] = "another config.model.name"
    if config.train.schedule != "plateau":
        keys = "train.plateau_epochs", "train.stop_epochs", "train.stop_gain"
        requirements |= dict.fromkeys(keys, "config.train.schedule=plateau")
    return requirements
