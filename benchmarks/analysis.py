"""The end-to-end duration and peak memory of `predict`, `audit` and `report`, and the duration of `load`."""

import dataclasses
import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.context import SAMPLE_RATE_HZ, BenchmarkContext, generate_noise
from benchmarks.harness import Row, measure_command, run_in_subprocess
from noisy_sed.label_quality.posterior import LabelPosterior
from noisy_sed.runs.directory import TrialDirectory, hash_clip_records, write_clip_records

_PER_CLIP_OUTPUT_KEYS = ("regular", "with_tails", "logits", "embeddings", "descriptors", *LabelPosterior._fields)


def generate_rows(context: BenchmarkContext) -> Iterator[Row]:
    """Trains DenSE for one epoch, and yields the timings of the commands that read its run directory."""
    run_directory = context.directory / "analysed"
    flags = f"--config.data.source={context.write_manifest(120, 10)}", "--config.train.max_epochs=1"
    _time_command(context, "--config=configs/dense_lq.py", *flags, f"--workdir={run_directory}")
    yield from _generate_predict_rows(context, run_directory)
    for clip_count in (1_000, 10_000) if context.quick else (10_000, 100_000):
        yield from _generate_large_run_rows(context, run_directory, clip_count)


def _time_command(context: BenchmarkContext, *arguments: object, repeat_count: int = 1) -> tuple[list[float], str]:
    """Returns the seconds of each repeat, and the formatted peak memory."""
    runs = [run_in_subprocess(measure_command, context.environment, arguments=arguments) for _ in range(repeat_count)]
    return [run["seconds"] for run in runs], f"{max(run['child_gb'] for run in runs):.2f} GB"


def _generate_predict_rows(context: BenchmarkContext, run_directory: Path) -> Iterator[Row]:
    def time_predict(audio_path: Path, repeat_count: int = 1) -> tuple[list[float], str]:
        output_flag = f"--out={context.directory}/predicted.csv"
        return _time_command(context, "predict", run_directory, audio_path, output_flag, repeat_count=repeat_count)

    file_count, minute_count = (100, 18) if context.quick else (400, 180)
    (audio_directory := context.directory / "audio").mkdir()
    for index in range(file_count):
        soundfile.write(audio_directory / f"{index}.wav", generate_noise(5 * SAMPLE_RATE_HZ, index), SAMPLE_RATE_HZ)
    time_predict(audio_directory / "0.wav")  # fills the compilation cache
    single_file_s, memory = time_predict(audio_directory / "0.wav", repeat_count=5)
    yield Row("`predict`, one file of 5 s, DenSE", single_file_s, "", [], "s", "under 4 s", memory)

    seconds, memory = time_predict(audio_directory)
    stages = run_in_subprocess(
        time_predict_stages, context.environment, run_directory=run_directory, audio_directory=audio_directory
    )
    note = f"start-up {statistics.median(single_file_s):.1f} s, decoding only {stages['decoding_s']:.1f} s, "
    note += f"model only {stages['model_s']:.1f} s; {memory}"
    yield Row(f"`predict`, {file_count} files of 5 s", seconds, "", [], "s", "decoding plus model", note)

    with soundfile.SoundFile(recording_path := context.directory / "long.wav", "w", SAMPLE_RATE_HZ, 1) as file:
        for _ in range(minute_count):
            file.write(generate_noise(60 * SAMPLE_RATE_HZ, 0))
    seconds, memory = time_predict(recording_path)
    yield Row(f"`predict`, one recording of {minute_count} minutes", seconds, "", [], "s", "bounded memory", memory)


def _generate_large_run_rows(context: BenchmarkContext, run_directory: Path, clip_count: int) -> Iterator[Row]:
    large_directory = _create_enlarged_run(run_directory, clip_count)
    load_s = run_in_subprocess(time_load, context.environment, run_directory=large_directory)["seconds"]
    workload = f"`load`, summary, history, results and parameters, {clip_count:,} clips"
    yield Row(workload, [load_s], "", [], "s", "under 2 s")
    seconds, memory = _time_command(context, "audit", large_directory, f"--out={large_directory}_audit")
    yield Row(f"`audit`, {clip_count:,} clips", seconds, "", [], "s", "linear", memory)
    seconds, memory = _time_command(context, "report", large_directory)
    note = f"{memory}; page size {(large_directory / 'report.html').stat().st_size / 1e6:.1f} MB"
    yield Row(f"`report`, {clip_count:,} clips", seconds, "", [], "s", "linear, under 20 MB", note)


def _create_enlarged_run(run_directory: Path, clip_count: int) -> Path:
    """Returns a copy of the run with `clip_count` repeated clips and jittered vectors. Training would take hours."""
    large_directory = shutil.copytree(run_directory, run_directory.with_name(f"enlarged_{clip_count}"))
    trial, rng = TrialDirectory(large_directory, "main"), np.random.default_rng(0)
    clips, outputs_path = trial.read_clips(), trial.get_seed_directory(0).outputs_path
    source_indices = np.arange(clip_count) % len(clips)
    repeated_clips = [
        clips[source_index]._replace(group=str(index), audio=f"{clips[source_index].audio}/{index}")
        for index, source_index in enumerate(source_indices)
    ]
    write_clip_records(large_directory, digest := hash_clip_records(repeated_clips), repeated_clips)
    trial.write_record(dataclasses.replace(trial.read_record(), clips=digest))
    arrays = dict(np.load(outputs_path))
    arrays |= {key: arrays[key][source_indices] for key in _PER_CLIP_OUTPUT_KEYS}
    for key in ("descriptors", "embeddings"):
        arrays[key] += arrays[key].std(0) * rng.standard_normal(arrays[key].shape, np.float32)
    np.savez(outputs_path, **arrays)
    return large_directory


def time_predict_stages(run_directory: str, audio_directory: str) -> dict[str, float]:
    """Returns the "decoding_s" and "model_s" of the model in `run_directory` on the files in `audio_directory`."""
    import noisy_sed

    predictor = noisy_sed.load(run_directory).create_predictor()
    extractor, clips = predictor.model.extractor, predictor.list_clips(audio_directory)
    predictor.model.compute_outputs([extractor.extract_features(clips[0])])  # compiles
    start_s = time.perf_counter()
    features = [clip_features for _, clip_features in extractor.extract_all(clips, {})]
    decoded_s = time.perf_counter()
    predictor.model.compute_outputs(features)
    for clip_features in features:
        extractor.is_silent(clip_features.values)
    return {"decoding_s": decoded_s - start_s, "model_s": time.perf_counter() - decoded_s}


def time_load(run_directory: str) -> dict[str, float]:
    """Returns the "seconds" to open `run_directory` and read its summary, tables and parameters, after imports."""
    import pandas  # noqa: F401

    from noisy_sed import load

    start_s = time.perf_counter()
    run = load(run_directory)
    run._repr_html_(), run.history, run.results, run.parameters()
    return {"seconds": time.perf_counter() - start_s}
