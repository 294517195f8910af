"""Measures noisy_sed's training, through the command and through `noisy_sed.train`."""

import itertools
import tempfile
from typing import Any, Literal

import noisy_sed
from benchmarks.harness import format_override_flags, read_metrics, run_command, run_main
from noisy_sed import process


def time_training(
    model: str,
    overrides: dict[str, Any],
    interface: Literal["command", "python", "truncated"] = "command",
    max_steps: int = 0,
) -> dict[str, Any]:
    """Trains with cross-entropy in a temporary run directory, and returns the timings of `metrics.jsonl`.

    Args:
      model: "baseline", "dense", "compact", or "custom" for `plain_flax.SmallNet`, which needs the "python" interface.
      overrides: Config values by dotted key.
      interface: "command" runs the command, and "python" calls `noisy_sed.train`. "truncated" runs the command in this
        process, with epochs of `max_steps` steps and without the final evaluation.
      max_steps: The length of a truncated epoch.

    Returns:
      "step_ms" and "epoch_s" of each epoch after the first ("step_ms" is of the first if there is no other),
      "compile_s", and the Unix time "first_step_at".
    """
    config_path = f"configs/{'dense' if model == 'dense' else 'baseline'}_cce.py"
    overrides = overrides | ({"model.name": model} if model == "compact" else {})
    with tempfile.TemporaryDirectory() as run_directory:
        flags = [f"--config={config_path}", f"--workdir={run_directory}", *format_override_flags(overrides)]
        if interface == "command":
            run_command(*flags)
        elif interface == "truncated":
            _train_truncated(flags, max_steps)
        else:
            from benchmarks.plain_flax import SmallNet

            module = SmallNet(20) if model == "custom" else None
            noisy_sed.train(_load_config(config_path, overrides), run_directory, module)
        history = read_metrics(run_directory)
    first_epoch, batch_size = history[0], overrides.get("train.batch_size", 64)
    return {
        "step_ms": [compute_step_ms(row, batch_size) for row in history[1:] or history],
        "epoch_s": [row["finished_at"] - previous["finished_at"] for previous, row in itertools.pairwise(history)],
        "compile_s": first_epoch["compile_seconds"],
        "first_step_at": first_epoch["finished_at"] - first_epoch["validation_seconds"] - first_epoch["train_seconds"],
    }


def compute_step_ms(metrics_row: dict[str, Any], batch_size: int = 64) -> float:
    """Returns the milliseconds per step of `batch_size` patches in the epoch of `metrics_row`."""
    return metrics_row["train_seconds"] / metrics_row["train_patches"] * batch_size * 1e3


def _train_truncated(flags: list[str], max_steps: int) -> None:
    process.configure_environment()
    from noisy_sed.training import trainer, worker

    shuffle_into_batches = trainer.shuffle_into_batches
    trainer.shuffle_into_batches = lambda patch_indices, batch_size, rng: shuffle_into_batches(
        patch_indices, batch_size, rng
    ).select_steps(slice(max_steps))
    worker._finalise_seeds = lambda trainer, writer: trainer.seeds.clear()  # the original evaluates every clip
    run_main(flags)


def _load_config(path: str, overrides: dict[str, Any]) -> Any:
    from noisy_sed.config.loading import ConfigFile
    from noisy_sed.config.train import create_schema

    return ConfigFile(path).load_config(create_schema, {key: str(value) for key, value in overrides.items()})


def time_interleaved_variants(
    model: str, variants: dict[str, dict[str, Any]], epoch_count: int
) -> dict[str, list[float]]:
    """Times several configs in alternating epochs, since their difference is smaller than the machine's drift.

    Args:
      model: "baseline" or "dense".
      variants: Config overrides by variant name.
      epoch_count: The number of timed epochs, after one warm-up epoch.

    Returns:
      The milliseconds per step of each epoch, by variant name.
    """
    from noisy_sed.config import automatic
    from noisy_sed.config.builders import DatasetBuilder, create_classifier
    from noisy_sed.execution.sharding import SeedSharding
    from noisy_sed.training.scheduler import CompilationGroup
    from noisy_sed.training.state import SeedSpec
    from noisy_sed.training.trainer import Trainer

    trainers = {}
    for name, overrides in variants.items():
        config = _load_config(f"configs/{model}_cce.py", overrides)
        source = (builder := DatasetBuilder(config)).assign_clips()
        config = automatic.apply_settings(config, builder.fit_settings(source, automatic.list_automatic_keys(config)))
        dataset, spec = builder.build_dataset(source), SeedSpec(name, 0, config)
        classifier = create_classifier(config, dataset.class_count, dataset.extractor)
        trainer = Trainer(CompilationGroup([config], dataset, classifier, [spec]), SeedSharding.from_local_devices())
        trainer.assign_slots({0: trainer.create_seed(spec)})
        trainers[name] = trainer
    for _ in range(epoch_count + 1):
        for trainer in trainers.values():
            trainer.run_epoch()
    return {name: [compute_step_ms(row) for row in trainer.seeds[0].history[1:]] for name, trainer in trainers.items()}


def count_step_gflop(model: str) -> dict[str, float]:
    """Returns XLA's GFLOP count of a forward and backward pass of `model`, for "plain_flax" and for "noisy_sed"."""
    import jax

    from benchmarks import plain_flax
    from noisy_sed.models import MODELS, Numerics

    def count_gflop(module: Any) -> float:
        key, patches = jax.random.key(0), jax.ShapeDtypeStruct((64, 100, 96, 1), "float32")

        def compute_loss(variables: dict, patches: jax.Array) -> jax.Array:
            return module.apply(variables, patches, True, rngs={"dropout": key}, mutable="batch_stats")[0][0].sum()

        variables = jax.eval_shape(lambda patches: module.init(key, patches, False), patches)
        with jax.default_device(jax.devices("cpu")[0]):
            costs: Any = jax.jit(jax.grad(compute_loss)).lower(variables, patches).cost_analysis()
        return costs["flops"] / 1e9

    return {
        "plain_flax": count_gflop(plain_flax.MODELS[model](20)),
        "noisy_sed": count_gflop(MODELS[model](20, Numerics.best())),
    }
