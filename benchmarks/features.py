"""Feature extraction from a directory of WAV files to disk, against a librosa loop."""

import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.context import SAMPLE_RATE_HZ, BenchmarkContext, generate_noise
from benchmarks.harness import Row, run_in_subprocess, run_main

_REFERENCE_NAME = "librosa loop"


def generate_rows(context: BenchmarkContext) -> Iterator[Row]:
    """Yields the extraction time with and without start-up, for each file count and interpreter."""
    audio_directory, output_directory = context.directory / "wavs", context.directory / "features"
    rng, written_count = np.random.default_rng(0), 0
    recording = (generate_noise(40 * SAMPLE_RATE_HZ, 0) * 2**15).astype(np.int16)
    implementations = {machine["jax"]: (time_prepare, python) for python, machine in context.machines.items()}
    implementations[_REFERENCE_NAME] = time_librosa, next(iter(context.machines))
    for file_count in (200,) if context.quick else (200, 2000):
        for index in range(written_count, file_count):
            duration_s = np.clip(rng.exponential(9), 0.3, 30)  # approximates the distribution of FSDnoisy18k
            path = audio_directory / f"class_{index % 20}" / f"{index}.wav"
            path.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, recording[index:][: int(duration_s * SAMPLE_RATE_HZ)], SAMPLE_RATE_HZ)
        written_count = file_count
        total_s, extraction_s = defaultdict(list), defaultdict(list)
        for _ in range(1 if context.quick else 3):
            for name, (function, python) in implementations.items():
                start_s = time.perf_counter()
                result = run_in_subprocess(
                    function,
                    context.environment,
                    python,
                    audio_directory=audio_directory,
                    output_directory=output_directory,
                )
                total_s[name].append(time.perf_counter() - start_s)
                extraction_s[name].append(result["seconds"])
                shutil.rmtree(output_directory)
        for version in list(implementations)[:-1]:
            for scope, durations_s in (("end to end", total_s), ("after imports", extraction_s)):
                workload = f"Features of {file_count:,} files, {scope}, {version}"
                yield Row(workload, durations_s[version], _REFERENCE_NAME, durations_s[_REFERENCE_NAME], "s", "2x")


def time_prepare(audio_directory: str, output_directory: str) -> dict[str, float]:
    """Returns the "seconds" of `prepare` from `audio_directory` to the cache `output_directory`, after imports."""
    import noisy_sed.main
    from noisy_sed import process

    process.configure_environment()
    import noisy_sed.features.spectrogram
    import noisy_sed.training.prepare  # noqa: F401

    start_s = time.perf_counter()
    flags = f"--config.data.source={audio_directory}", f"--config.data.cache_dir={output_directory}"
    run_main(["prepare", "--config=configs/dense_lq.py", *flags])
    return {"seconds": time.perf_counter() - start_s}


def time_librosa(audio_directory: str, output_directory: str) -> dict[str, float]:
    """Returns the "seconds" that librosa takes from `audio_directory` to `output_directory`, after imports."""
    from librosa import stft
    from librosa.filters import get_window, mel

    start_s = time.perf_counter()
    mel_matrix = mel(sr=SAMPLE_RATE_HZ, n_fft=2048, n_mels=96, norm=None)
    window = get_window("hamming", 1764).astype(np.float32)
    Path(output_directory).mkdir()
    for path in sorted(Path(audio_directory).glob("*/*.wav")):
        samples, _ = soundfile.read(path, dtype="float32")
        samples -= samples.mean()
        samples /= abs(samples).max() + 0.005
        if len(samples) < 2 * SAMPLE_RATE_HZ:
            samples = np.resize(samples, 2 * SAMPLE_RATE_HZ)
        spectrum = stft(samples, n_fft=2048, hop_length=882, win_length=1764, window=window, pad_mode="reflect")
        np.save(Path(output_directory, path.stem), np.log10(mel_matrix @ abs(spectrum) ** 2 + 2.22e-16).T)
    return {"seconds": time.perf_counter() - start_s}
