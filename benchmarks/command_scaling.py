"""The duration and peak memory of every command, at a typical input size and at ten times that size."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.context import SAMPLE_RATE_HZ, BenchmarkContext, generate_noise
from benchmarks.harness import Row, measure_command, run_in_subprocess

_CLASS_COUNT, _EMBEDDING_SIZE, _IVECTOR_SIZE = 20, 768, 400


def generate_rows(context: BenchmarkContext) -> Iterator[Row]:
    """Yields one row per command, with the larger input as the reference."""
    clip_count = 50 if context.quick else 500
    _measure_commands(context, 40)  # fills the compilation cache
    small_runs, large_runs = _measure_commands(context, clip_count), _measure_commands(context, 10 * clip_count)
    for (workload, small), large in zip(small_runs.items(), large_runs.values(), strict=True):
        memory = f"{small['child_gb']:.2f} and {large['child_gb']:.2f} GB"
        yield Row(workload, [small["seconds"]], "10x input size", [large["seconds"]], "s", "under 10x", memory)


def _measure_commands(context: BenchmarkContext, clip_count: int) -> dict[str, dict[str, float]]:
    directory, vector_count = context.directory / f"scaling_{clip_count}", 4 * clip_count
    audio_directory, audio_run, head_run = directory / "audio", directory / "run", directory / "head"
    _write_audio(audio_directory, clip_count)
    _write_vectors(directory, vector_count)
    embeddings_path, robust_flag = directory / "embeddings.npy", "--config=configs/robust.py"
    audio_flags = robust_flag, f"--config.data.source={audio_directory}"
    short_run_flags = "--config.seeds=0", "--config.train.max_epochs=3", f"--workdir={audio_run}"
    head_flags = f"--config.data.source={directory}/rows.csv", f"--config.data.embeddings={embeddings_path}"
    split_flags = [f"--config.data.{split}={directory}/{split}.npz" for split in ("train", "dev", "test")]
    commands: dict[str, list[object]] = {
        f"`prepare`, {clip_count:,} clips of 3 s": ["prepare", *audio_flags],
        "`train`, `robust`, one seed, three epochs": [*audio_flags, *short_run_flags],
        "`predict`, same clips": ["predict", audio_run, audio_directory, f"--out={directory}/predicted.csv"],
        "`audit`": ["audit", audio_run, f"--out={directory}/audit"],
        "`report`": ["report", audio_run],
        f"`train`, `robust`, {vector_count:,} embeddings": [robust_flag, *head_flags, f"--workdir={head_run}"],
        "`predict`, same embeddings": ["predict", head_run, embeddings_path, f"--out={head_run}.csv"],
    }
    for name in ("openset_best", "openset_kse"):
        run_directory = directory / name
        flags = f"--config=configs/{name}.py", *split_flags, f"--workdir={run_directory}"
        commands[f"`{name}`, {vector_count:,} training vectors"] = ["openset", *flags]
        label_arguments = run_directory, directory / "train.npz", f"--out={run_directory}.csv"
        commands[f"`label`, same vectors, `{name}`"] = ["label", *label_arguments]
    return {
        workload: run_in_subprocess(measure_command, context.environment, arguments=arguments)
        for workload, arguments in commands.items()
    }


def _write_audio(directory: Path, clip_count: int) -> None:
    for clip_index in range(clip_count):
        class_index = clip_index % _CLASS_COUNT
        (path := directory / str(class_index) / f"{clip_index}.wav").parent.mkdir(parents=True, exist_ok=True)
        tone = np.sin(np.arange(3 * SAMPLE_RATE_HZ, dtype=np.float32) * (1 + class_index) / 40)
        soundfile.write(path, generate_noise(3 * SAMPLE_RATE_HZ, clip_index) + tone / 4, SAMPLE_RATE_HZ)


def _write_vectors(directory: Path, vector_count: int) -> None:
    rng, labels = np.random.default_rng(0), np.arange(vector_count) % _CLASS_COUNT
    centres = rng.normal(size=(_CLASS_COUNT + 6, _EMBEDDING_SIZE)) / 3  # the last 6 classes are out of set
    embeddings = centres[labels] + rng.normal(size=(vector_count, _EMBEDDING_SIZE))
    np.save(directory / "embeddings.npy", embeddings.astype(np.float32))
    lines = (f"{index}.wav,{label}\n" for index, label in enumerate(labels))
    (directory / "rows.csv").write_text("path,label\n" + "".join(lines))
    open_set_labels = rng.integers(len(centres), size=vector_count // 2)
    for split, split_labels in {"train": labels, "dev": open_set_labels, "test": open_set_labels}.items():
        vectors = centres[split_labels, :_IVECTOR_SIZE] + rng.normal(size=(len(split_labels), _IVECTOR_SIZE))
        np.savez(directory / f"{split}.npz", vectors=vectors.astype(np.float32), labels=split_labels)
