import collections
from pathlib import Path

import pytest

from noisy_sed.data.sources import SourceOptions, read_source


@pytest.mark.parametrize(
    ("subset", "train_count"), [("noisy", 15_813), ("clean", 1_772), ("noisy_small", 1_003), ("all", 17_585)]
)
def test_subsets_have_published_clip_counts(shared_data, subset, train_count):
    source = read_source(str(shared_data / "fsdnoisy18k"), SourceOptions(Path("unused"), subset))
    assert collections.Counter(clip.split for clip in source.clips) == {"train": train_count, "test": 947}
    assert source.has_reference_results == (subset == "noisy")
