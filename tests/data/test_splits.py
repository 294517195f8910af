import collections
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import train_test_split

from noisy_sed.clips import Clip
from noisy_sed.data import splits
from noisy_sed.data.sources import SourceOptions, read_source
from noisy_sed.errors import InputError

OPTIONS = SourceOptions(Path("unused"), "noisy")


def draw_validation_mask(labels, groups=None):
    clips = [
        Clip(str(index), Path(), str(label), group=str(groups[index]) if groups else "")
        for index, label in enumerate(labels)
    ]
    return np.array([clip.split == "validation" for clip in splits.assign_validation_split("s", clips, 0.15)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na.wav,x\nb.wav,x", "at least two classes.*only 'x'"),
        ("path,label\na.wav,Dog bark\nb.wav,dog  bark", "differ only in case"),
        ("path,label,split\na.wav,x,\nb.wav,y,\nc.wav,z,test", "'z', in test: c.wav"),
    ],
)
def test_invalid_labels_error_names_source_and_cause(tmp_path, text, message):
    (tmp_path / "clips.csv").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=rf"(?s)(?=.*clips\.csv).*{message}"):
        splits.list_classes(read_source(str(tmp_path / "clips.csv"), OPTIONS))


def test_duplicates_of_held_out_clips_are_excluded_from_training():
    clips = [Clip(str(index), Path(), "a", split) for index, split in enumerate(["train"] * 4 + ["validation", "test"])]
    actual = splits.exclude_leaked_clips("s", clips, list("xxyzyz"))
    assert [clip.split for clip in actual] == ["train", "train", "copy", "copy", "validation", "test"]
    with pytest.raises(InputError, match="every training clip of a class has the same audio"):
        splits.exclude_leaked_clips("s", clips, list("yyyzyz"))


def test_validation_split_matches_reference_stratified_split():
    labels = np.random.default_rng(0).integers(5, size=333)
    expected = train_test_split(np.arange(333), test_size=0.15, stratify=labels, random_state=42)[1]
    assert set(np.flatnonzero(draw_validation_mask(labels))) == set(expected)


@given(st.integers(0, 2**31))
def test_grouped_split_keeps_groups_together_and_approximates_class_fractions(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(200, size=400)
    labels = np.where(rng.random(400) < 0.1, rng.integers(4, size=400), groups % 4)
    labels[0] = 4  # a class of one clip
    validation_mask = draw_validation_mask(labels, groups.tolist())
    assert not set(groups[validation_mask]) & set(groups[~validation_mask])
    assert not validation_mask[0]
    assert abs(np.bincount(labels, validation_mask) - 0.15 * np.bincount(labels)).max() <= np.bincount(groups).max()


def test_minimal_source_gives_one_validation_clip_or_input_error():
    assert draw_validation_mask([0, 0, 1, 1]).sum() == 1
    with pytest.raises(InputError, match="Cannot create a validation split"):
        draw_validation_mask([0, 1])


def test_fsdnoisy18k_splits_have_published_counts(shared_data):
    source = read_source(str(shared_data / "fsdnoisy18k"), OPTIONS)
    counts = collections.Counter(clip.split for clip in splits.assign_validation_split("s", source.clips, 0.15))
    assert counts == {"train": 13_441, "validation": 2_372, "test": 947}
    assert len(splits.list_classes(source)) == 20
    assert set(source.low_noise_classes) < set(splits.list_classes(source))


def test_class_whose_groups_exceed_the_fraction_is_validated():
    labels, groups = np.repeat([0, 1], [60, 21]), [*range(60), *(100 + np.arange(21) // 7)]
    assert np.bincount(labels[draw_validation_mask(labels, groups)]).tolist() == [9, 7]


def test_drawn_validation_clip_that_duplicates_a_test_clip_is_excluded():
    train, test = Clip("", Path(), "a"), Clip("", Path(), "a", "test")
    clips = [train, *[train.reassign_split("validation")] * 2, test]
    assert [clip.split for clip in splits.exclude_leaked_clips("s", clips, list("xyzz"))][1:3] == ["validation", "copy"]
    assert [clip.split for clip in splits.exclude_leaked_clips("s", clips, list("xzzz"))][1:3] == ["validation"] * 2
