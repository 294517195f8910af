"""Normalisation, spelling conflicts and integer encoding of labels."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

import numpy as np


def normalise_label(label: str) -> str:
    """Returns `label` in Unicode NFC. macOS and Windows encode accents differently, but display them identically."""
    return unicodedata.normalize("NFC", label)


def casefold_label(label: str) -> str:
    """Returns a comparison key of `label` that ignores case, whitespace and Unicode encoding."""
    return "".join(unicodedata.normalize("NFKC", label).casefold().split())


def find_spelling_conflicts(labels: Iterable[str]) -> list[list[str]]:
    """Returns the sorted groups of distinct `labels` that differ only in case, spaces, encoding, or a final . or .0."""
    spellings_by_key = defaultdict(list)
    for label in sorted(set(labels)):
        spellings_by_key[re.sub(r"\.0?$", "", casefold_label(label))].append(label)
    return [spellings for spellings in spellings_by_key.values() if len(spellings) > 1]


def encode_labels(labels: Iterable[str], classes: Iterable[str]) -> np.ndarray:
    """Returns the index in `classes` of each of `labels`, shape `[label_count]`."""
    class_indices = {name: index for index, name in enumerate(classes)}
    return np.array([class_indices[label] for label in labels])


def encode_groups(groups: Iterable[str]) -> np.ndarray:
    """Returns each clip's group index from 0, shape `[clip_count]`. An empty name is a group of one clip."""
    names = [f"group {group}" if group else str(index) for index, group in enumerate(groups)]
    return np.unique(names, return_inverse=True)[1]


def count_class_groups(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns the number of distinct `groups` in each class of `labels`. Both are indices, shape `[clip_count]`."""
    return np.bincount(np.unique([labels, groups], axis=1)[0])
