"""The names that data sets give their splits."""

from collections.abc import Iterable

_DEVELOPMENT_NAMES = ("dev", "devel", "development")
SPLITS_BY_NAME = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("validation", "validate", "valid", "val", *_DEVELOPMENT_NAMES), "validation"),
    **dict.fromkeys(("test", "testing", "tst", "eval", "evaluation", "holdout"), "test"),
}


def map_split_names(names: Iterable[str]) -> dict[str, str]:
    """Returns the split of each of a data set's `names` that is a split name, in any case.

    "dev" is the validation split beside a training split. Without one it is the training split, as in DCASE.
    """
    splits = {name: split for name in names if (split := SPLITS_BY_NAME.get(name.lower()))}
    if "train" in splits.values():
        return splits
    return {name: "train" if name.lower() in _DEVELOPMENT_NAMES else split for name, split in splits.items()}
