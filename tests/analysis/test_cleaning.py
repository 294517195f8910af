from types import SimpleNamespace

import numpy as np
import pytest

from noisy_sed.analysis.cleaning import apply_decisions
from noisy_sed.clips import ClipRecord
from noisy_sed.errors import InputError


def create_clip(name, label="a", split="train", given_split=None, verified=False):
    return ClipRecord(name, None, None, label, split, "", None, given_split or split, name, f"/{name}", verified)


def create_audit(clips, issue_type):
    """Gives every clip outside the test split `issue_type`, the other class as suggestion, and a rising score."""
    indices = np.flatnonzero([clip.split != "test" for clip in clips])
    suggested_classes = [int(clips[index].label == "a") for index in indices]
    return SimpleNamespace(
        trial=SimpleNamespace(clips=clips, classes=["a", "b"]),
        clip_indices=indices,
        error_probabilities=np.linspace(0.9, 1, len(indices)),
        issues=SimpleNamespace(issue_types=[issue_type] * len(indices), suggested_classes=suggested_classes),
    )


CLIPS = [
    create_clip("train"),
    create_clip("given", split="validation"),
    create_clip("drawn", split="validation", given_split="train"),
    create_clip("drawn", split="copy", given_split="train"),  # the same file, listed twice
    create_clip("test", split="test"),
    create_clip("verified", verified=True),
    create_clip("verified"),
    create_clip("other class", "b", verified=True),
]


@pytest.mark.parametrize(
    ("issue_type", "expected"), [("mislabelled", "b"), ("out_of_vocabulary", None), ("unsure", "a")]
)
def test_corrections_change_only_unverified_training_clips(issue_type, expected):
    assert apply_decisions(create_audit(CLIPS, issue_type), {}) == [expected, *"aaaaaab"]


def test_decisions_change_validation_and_verified_clips_and_all_rows_of_their_range():
    decisions = {0: "action:keep", 1: "action:drop", 2: "class:b", 5: "action:drop"}
    labels = apply_decisions(create_audit(CLIPS, "mislabelled"), decisions)
    assert labels == ["a", None, "b", "b", "a", None, None, "b"]


def test_conflicting_decisions_on_one_range_raise_input_error():
    with pytest.raises(InputError, match="rows of drawn have different decisions"):
        apply_decisions(create_audit(CLIPS, "ok"), {2: "action:keep", 3: "class:b"})


def test_emptied_class_keeps_its_least_suspect_clip_that_was_not_dropped_by_decision():
    clips = [create_clip(str(index), label) for index, label in enumerate("aaabb")]
    labels = apply_decisions(create_audit(clips, "out_of_vocabulary"), {0: "action:drop"})
    assert labels == [None, "a", None, "b", None]
