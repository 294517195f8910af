from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from noisy_sed.clips import Clip, ClipRecord, Source
from noisy_sed.config.builders import DatasetBuilder
from noisy_sed.data.assignment import draw_assignment, restore_assignment
from noisy_sed.data.noise import Noise
from noisy_sed.errors import InputError

SPLITS = ["train"] * 20 + ["validation"] * 4 + ["test"] * 6
SOURCE = Source(
    "letters",
    [
        Clip(f"{label}{index}", Path(f"{label}{index}"), label, split)
        for label in "abcde"
        for index, split in enumerate(SPLITS)
    ],
)
EXTERNAL_CLIPS = [
    Clip(f"x{index}", Path(f"x{index}"), group=f"recording {index // 7}" * (index < 35)) for index in range(70)
]


def apply_noise(noise):
    return draw_assignment(SOURCE, noise, validation_fraction=0.15)


def get_noise_type(clip):
    return "clean" if clip.label == clip.true_label else "flipped" if clip.true_label else "out_of_vocabulary"


def count_noise_types(clips, split):
    return Counter(get_noise_type(clip) for clip in clips if clip.split == split)


@pytest.fixture
def assign_clips(tiny_config, tmp_path):
    """Returns a function that draws the splits and noise of a manifest with 100 clips in each of six classes."""

    def build_clips(changes, group_size):
        rows = [f"{index}.wav,{'abcdef'[index // 100]},{index // group_size}" for index in range(600)]
        (tmp_path / "clips.csv").write_text("\n".join(["path,label,group", *rows]))
        config = tiny_config({"data.source": str(tmp_path / "clips.csv")} | changes)
        return DatasetBuilder(config).assign_clips().clips

    return build_clips


@given(st.integers(0, 2**31 - 1), st.integers(0, 6), st.integers(0, 6), st.integers(0, 6))
def test_noise_has_exact_rates_and_preserves_true_labels_and_test_split(seed, symmetric_steps, pair_steps, oov_steps):
    noise = Noise(symmetric_steps / 20, pair_steps / 20, oov_steps / 20 + 0.05, seed, external_clips=EXTERNAL_CLIPS)
    clips = apply_noise(noise).clips
    assert clips == apply_noise(noise).clips
    for split, clips_per_step in {"train": 5, "validation": 1}.items():
        counts = count_noise_types(clips, split)
        assert counts["flipped"] == clips_per_step * (symmetric_steps + pair_steps)
        assert counts["out_of_vocabulary"] == clips_per_step * (oov_steps + 1)
    assert all(clip.true_label == clip.path[0].strip("x") for clip in clips)
    expected_test_clips = [(clip.path, clip.label) for clip in SOURCE.clips if clip.split == "test"]
    assert [(clip.path, clip.label) for clip in clips if clip.split == "test"] == expected_test_clips
    train_names, validation_names = (
        {name for clip in clips if clip.split == split for name in (clip.group, clip.path) if name}
        for split in ("train", "validation")
    )
    assert not train_names & validation_names


@pytest.mark.parametrize("key", ["noise.symmetric", "noise.pair"])
@pytest.mark.parametrize("seed", range(3))
def test_flip_rate_is_exact_in_train_and_in_drawn_validation_split(assign_clips, key, seed):
    clips = assign_clips({key: 0.2, "noise.seed": seed}, group_size=1)
    assert count_noise_types(clips, "train") == {"clean": 408, "flipped": 102}
    assert count_noise_types(clips, "validation") == {"clean": 72, "flipped": 18}


@pytest.mark.parametrize("group_size", [1, 5, 10])
@pytest.mark.parametrize("seed", range(3))
def test_out_of_vocabulary_rate_is_exact_in_drawn_splits_and_no_group_spans_splits(assign_clips, group_size, seed):
    clips = assign_clips({"noise.out_of_vocabulary": 0.2, "noise.seed": seed}, group_size)
    for split in ("train", "validation"):
        counts = count_noise_types(clips, split)
        assert counts["out_of_vocabulary"] == round(0.2 * counts.total()) > 0
    splits_by_group = defaultdict(set)
    for clip in clips:
        splits_by_group[int(Path(clip.path).stem) // group_size].add(clip.split)
    assert {len(splits) for splits in splits_by_group.values()} == {1}


def test_pair_noise_flips_to_next_class_and_symmetric_noise_to_any_class():
    pair_flips, symmetric_flips = (
        {clip.true_label + clip.label for clip in apply_noise(noise).clips if get_noise_type(clip) == "flipped"}
        for noise in (Noise(pair=0.5), Noise(symmetric=0.9))
    )
    assert pair_flips == {"ab", "bc", "cd", "de", "ea"}
    assert len(symmetric_flips) == 20


def test_out_of_vocabulary_clips_default_to_left_out_classes_listed_in_source_name():
    source = apply_noise(Noise(out_of_vocabulary=0.4))
    left_out_classes = sorted(set("abcde") - {clip.label for clip in source.clips})
    assert len(left_out_classes) == 2
    replacements = [clip for clip in source.clips if get_noise_type(clip) == "out_of_vocabulary"]
    assert {clip.path[0] for clip in replacements} == set(left_out_classes)
    assert source.name == f"letters with 40% out of vocabulary noise (seed 0), without {', '.join(left_out_classes)}"


def test_zero_noise_leaves_source_unchanged():
    assert apply_noise(Noise()) == SOURCE


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        (Noise(out_of_vocabulary=0.5, left_out_classes=["a"]), "needs 40 more replacement clips, but 24 are"),
        (Noise(left_out_classes=["z"]), "names 'z'"),
        (Noise(left_out_classes="abcd"), "fewer than two classes"),
    ],
)
def test_infeasible_noise_raises_input_error(noise, message):
    with pytest.raises(InputError, match=message):
        apply_noise(noise)


def test_single_out_of_vocabulary_recording_serves_drawn_validation_split(caplog):
    clips = [Clip(f"{index}.wav", Path(f"{index}.wav"), "ab"[index % 2]) for index in range(100)]
    ranges = [Clip("long.wav", Path("long.wav"), start_s=second, end_s=second + 1) for second in range(20)]
    noisy = draw_assignment(Source("source", clips), Noise(out_of_vocabulary=0.2, external_clips=ranges), 0.2).clips
    replacements = [clip for clip in noisy if clip.true_label == ""]
    assert sorted(clip.start_s for clip in replacements) == list(range(20))
    assert sum(clip.split == "validation" for clip in replacements) == 4
    assert "train and validation have one in common" in caplog.text


def verify_clips(is_verified):
    return Source("letters", [replace(clip, verified=is_verified(int(clip.path[1:]))) for clip in SOURCE.clips])


def test_noise_has_exact_rates_without_corrupting_verified_clips():
    source = verify_clips(lambda index: index % 2 == 0)
    clips = draw_assignment(source, Noise(0.1, 0.1, 0.2, external_clips=EXTERNAL_CLIPS), 0.15).clips
    assert count_noise_types(clips, "train") == {"clean": 60, "flipped": 20, "out_of_vocabulary": 20}
    expected = [(clip.path, clip.label) for clip in source.clips if clip.verified]
    assert [(clip.path, clip.label) for clip in clips if clip.verified] == expected


def test_rate_above_unverified_fraction_raises_input_error():
    with pytest.raises(InputError, match="must corrupt 30 train clips, but only 25 are not verified"):
        draw_assignment(verify_clips(lambda index: index >= 5), Noise(symmetric=0.3), 0.15)


def test_stored_noise_is_not_restored_onto_clip_that_is_now_verified():
    noise = Noise(symmetric=0.2)
    records = [ClipRecord.from_clip(clip, clip.path) for clip in apply_noise(noise).clips]
    store = SimpleNamespace(compute_audio_keys=lambda clips: (dict(enumerate(clip.path for clip in clips)), {}))
    assert restore_assignment(SOURCE, noise, records, store).clips == [
        replace(clip, given_split=clip.split) for clip in apply_noise(noise).clips
    ]
    assert restore_assignment(verify_clips(lambda index: True), noise, records, store) is None
