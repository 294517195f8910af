"""Writes the format version 1 fixtures in `version_1/`, with the outputs of the release that wrote them.

Run it from the repository root, on a CPU, against a checkout of the release:

    git worktree add /tmp/release f78129b
    PYTHONPATH=/tmp/release python tests/compatibility/generate_version_1.py

It imports internal modules of that commit, so it fails on later code. Never regenerate the fixtures to make a test
pass: they stand for the runs that users already have. The archives extract into one root directory:

    data/       generated audio, its manifest and embeddings, new inputs to predict on, and open-set vectors
    runs/       run directories, with only the last checkpoint of each seed
    audits/     audit directories, with applied and pending decisions
    saved/      files of `openset.save`
    expected/   the release's outputs, as JSON
"""

import contextlib
import json
import os
import shutil
import signal
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import scenarios
import soundfile

import noisy_sed
from noisy_sed import openset
from noisy_sed.errors import Interrupted

ROOT_DIRECTORY = Path("/tmp/noisy_sed_version_1")  # runs store absolute paths under it
SAMPLE_RATE_HZ = 8000
# The carrier and amplitude modulation frequencies of each class, in Hz.
CLASS_FREQUENCIES = {"beep": (1500, 12), "buzz": (700, 25), "hum": (250, 0), "whistle": (3000, 5)}
WRONG_LABELS = {("beep", 2): "hum", ("buzz", 5): "whistle", ("hum", 8): "beep", ("whistle", 1): "hum"}
# The seed, and the number of epochs that it has completed when it receives SIGTERM.
INTERRUPTIONS = {"paper_interrupted": (0, 3), "embeddings_interrupted": (1, 3), "custom_interrupted": (0, 1)}


def synthesise_clip(label, duration_s, rng):
    carrier_hz, modulation_hz = np.multiply(CLASS_FREQUENCIES[label], rng.uniform(0.9, 1.1, 2))
    time_s = np.arange(int(duration_s * SAMPLE_RATE_HZ)) / SAMPLE_RATE_HZ
    envelope = 0.3 + 0.2 * np.cos(2 * np.pi * modulation_hz * time_s)
    return envelope * np.sin(2 * np.pi * carrier_hz * time_s) + rng.normal(0, 0.03, len(time_s))


def write_clip(path, samples):
    path = Path("data", path)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, SAMPLE_RATE_HZ, subtype="PCM_U8")


def write_training_data():
    """Writes 12 training and 2 test clips of each class, in groups of 2, with one embedding each."""
    rng, rows, embeddings = np.random.default_rng(0), [], []
    centres = dict(zip(CLASS_FREQUENCIES, 3 * np.eye(4, 8), strict=True))
    for label in CLASS_FREQUENCIES:
        for index in range(14):
            write_clip(path := f"audio/{label}_{index}.wav", synthesise_clip(label, rng.uniform(0.3, 0.7), rng))
            split = "test" if index >= 12 else "train"
            rows.append((path, WRONG_LABELS.get((label, index), label), split, f"{label}_{index // 2}"))
            embeddings.append(rng.normal(centres[label], 0.6))
        write_clip(f"new/{label}.wav", synthesise_clip(label, 0.5, rng))
    pd.DataFrame(rows, columns=["path", "label", "split", "group"]).to_csv("data/manifest.csv", index=False)
    write_clip("new/long.wav", np.concatenate([synthesise_clip(label, 0.7, rng) for label in ("hum", "beep")]))
    write_clip("new/noise.wav", rng.normal(0, 0.2, 4000))
    write_clip("new/silence.wav", np.zeros(4000))
    np.save("data/embeddings.npy", np.float32(embeddings))
    np.save("data/new.npy", np.float32(rng.normal([*centres.values(), np.full(8, -3)], 0.6)))


def write_openset_data():
    """Writes 5 target classes. Dev and test also have 2 out-of-set classes."""
    rng, directory = np.random.default_rng(1), Path("data/vectors")
    centres = rng.normal(0, 2, (7, 6))
    directory.mkdir()
    for split, class_count, class_size in (("train", 5, 20), ("dev", 7, 12), ("test", 7, 6)):
        class_indices = np.repeat(np.arange(class_count), class_size)
        table = pd.DataFrame(rng.normal(centres[class_indices]).round(5)).add_prefix("x")
        table.insert(0, "id", [f"{split}_{index}" for index in table.index])
        table.insert(1, "label", [f"class_{index}" if index < 5 else "out_of_set" for index in class_indices])
        if split != "train":
            table[["id", "label"]].to_csv(directory / f"{split}_key.csv", index=False)
            del table["label"]
        table.to_csv(directory / f"{split}.csv", index=False)


def train_until_interrupted(name):
    """Trains with one step per device call, and raises SIGTERM after the first step of the chosen epoch."""
    from noisy_sed.models.platforms import Pacing
    from noisy_sed.training.loop import Trainer

    record_steps, (seed, epoch) = Trainer._note, INTERRUPTIONS[name]

    def record_steps_and_signal(trainer, state, *arguments):
        if (state.task.number, state.position) == (seed, (epoch, 0)):
            signal.raise_signal(signal.SIGTERM)
        record_steps(trainer, state, *arguments)

    with (
        mock.patch.object(Pacing, "steps_per_call", return_value=1),
        mock.patch.object(Trainer, "_note", record_steps_and_signal),
        contextlib.suppress(Interrupted),
    ):
        scenarios.train_run(name)
    assert list(Path(f"runs/{name}/trials/main/seed_{seed}/checkpoints").glob(f"epoch_{epoch}_step_*"))


def delete_redundant_files(name):
    from noisy_sed.training import checkpoints

    for seed_directory in Path(f"runs/{name}/trials/main").glob("seed_*"):
        for position in checkpoints.positions(seed_directory / "checkpoints")[1:]:
            checkpoints.path_of(seed_directory / "checkpoints", position).unlink()
        if name != "paper":
            shutil.rmtree(seed_directory / "orbax", ignore_errors=True)


def write_audit(name):
    """Writes an audit with two applied decisions, one of whose rows is then deleted, and two pending decisions.

    Returns:
      The outputs of applying the pending decisions. The directory keeps its state from before that.
    """
    directory = Path("audits", name)
    path = directory / "audit.csv"
    scenarios.run_command("audit", f"runs/{name}", f"--out={directory}")
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    table.loc[[0, len(table) - 1], "decision"] = ["keep", "drop"]
    table.assign(comment=["checked", *[""] * (len(table) - 1)]).to_csv(path, index=False)
    scenarios.apply_audit(name)
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    table.loc[[10, 11], "decision"] = ["drop", min(set(table.label) - {table.label[11]})]
    table[:-1].to_csv(path, index=False)
    shutil.copytree(directory, "backup")
    outputs = scenarios.apply_audit(name)
    shutil.rmtree(directory)
    Path("backup").rename(directory)
    return outputs


def write_training_run(name):
    """Writes `runs/NAME`, and returns its expected outputs."""
    is_interrupted = name in INTERRUPTIONS
    (train_until_interrupted if is_interrupted else scenarios.train_run)(name)
    delete_redundant_files(name)
    run = scenarios.load_run(name)
    option_names = [option_name for run_name, option_name in scenarios.PREDICTION_CASES if run_name == name]
    expected = {
        "stored": scenarios.read_stored_outputs(run),
        "predictions": {option_name: scenarios.predict_new_clips(run, option_name) for option_name in option_names},
    }
    if name in scenarios.AUDITED_RUNS:
        expected |= {"audit": scenarios.compute_audit(run), "applied_audit": write_audit(name)}
    if is_interrupted:
        scenarios.train_run(name, f"uninterrupted/{name}")
        finished_run = noisy_sed.load(f"uninterrupted/{name}")
        return expected | {
            "resumed": scenarios.read_training_outputs(finished_run),
            "resumed_weights": scenarios.sample_weights(finished_run),
        }
    return expected | {"predict_command": scenarios.run_predict_command(name), "embed": scenarios.embed_new_clips(run)}


def write_estimators():
    """Writes `saved/NAME.npz` for every class that `openset.save` accepts, and returns their expected outputs."""
    from noisy_sed.openset import storage

    detectors = {
        "kse": openset.KSE(),
        "kse_one_sided_calibrated": openset.KSE(one_sided=True, calibrated=True, max_members=18, seed=3),
        "class_mean": openset.ClassMean(),
        "knn": openset.NearestNeighbours(3),
        "one_class_svm": openset.OneClassSVM(degree=2, nu=0.4),
        "mahalanobis": openset.RelativeMahalanobis(),
        "fusion": openset.Fusion([openset.KSE(), openset.NearestNeighbours()], (0.3, 0.7)),
        "self_training": openset.SelfTraining(),
        "self_training_landmarks": openset.SelfTraining(share=0.25, landmarks=20),
    }
    systems = {
        "system_default": openset.OpenSetSystem(),
        "system_svm": openset.OpenSetSystem(openset.ClassMean(), ("wccn", "lda"), openset.KernelSVM(2.0), share=0.25),
        "system_linear": openset.OpenSetSystem(openset.RelativeMahalanobis(), ("centre",), openset.LinearBackend()),
    }
    step_names = ("centre", "whiten", "wccn", "lda", "length", "neighbour_metric")
    projections = {f"projection_{name}": openset.Projection((name,)) for name in step_names}
    arguments = (
        scenarios.read_vectors("train"),
        scenarios.read_csv("data/vectors/train.csv").label.tolist(),
        scenarios.read_vectors("dev"),
    )
    Path("saved").mkdir()
    expected, descriptions = {}, ""
    for estimators, method_names in (
        (detectors, ("score_samples", "left_out_scores")),
        (systems, ("predict", "score_samples")),
        (projections, ("transform",)),
        ({"cosine_baseline": openset.CosineBaseline()}, ("predict",)),
    ):
        for name, estimator in estimators.items():
            # Saved before any method is called, so that no lazily computed attribute is stored.
            openset.save(estimator.fit(*arguments), path := f"saved/{name}.npz")
            expected[name] = scenarios.evaluate_estimator(estimator, method_names)
            descriptions += np.load(path)["description"].item()
    missing_classes = [name for name in storage._CLASSES if f'"class": "{name}"' not in descriptions]
    assert not missing_classes and '{"share": [' in descriptions, missing_classes
    return expected


def write_expected(name, outputs):
    Path("expected").mkdir(exist_ok=True)
    Path("expected", f"{name}.json").write_text(json.dumps(outputs))


def write_archive(name, *patterns):
    def remove_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(scenarios.ARCHIVE_DIRECTORY / f"{name}.tar.xz", "w:xz") as archive:
        for pattern in patterns:
            for path in sorted(Path().glob(pattern)):
                archive.add(path, filter=remove_owner)


def write_fixtures():
    write_training_data()
    write_openset_data()
    for name in (*scenarios.FINISHED_RUNS, *scenarios.INTERRUPTED_RUNS):
        write_expected(name, write_training_run(name))
    for name in scenarios.OPENSET_RUNS:
        scenarios.train_run(name)
        stored_outputs = scenarios.read_openset_outputs(scenarios.load_run(name))
        write_expected(name, {"stored": stored_outputs, "label_command": scenarios.run_label_command(name)})
    write_expected("openset_saved", write_estimators())
    write_expected("dense_variables", scenarios.list_dense_variables())
    scenarios.ARCHIVE_DIRECTORY.mkdir(exist_ok=True)
    write_archive("data", "data", "expected/dense_variables.json")
    write_archive("openset", "*/openset_*", "saved")
    for name in (*scenarios.FINISHED_RUNS, *scenarios.INTERRUPTED_RUNS):
        write_archive(name, f"runs/{name}", f"audits/{name}", f"expected/{name}.json")
    scenarios.REFERENCE_LOSSES_PATH.write_text(json.dumps(scenarios.train_reference_sweep(), indent=1) + "\n")


if __name__ == "__main__":
    ROOT_DIRECTORY.mkdir()
    os.environ["XDG_CACHE_HOME"] = str(ROOT_DIRECTORY / "cache")
    try:
        with contextlib.chdir(ROOT_DIRECTORY):
            write_fixtures()
    finally:
        shutil.rmtree(ROOT_DIRECTORY)  # the tests must not depend on it
