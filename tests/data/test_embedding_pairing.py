import numpy as np
import pytest
from numpy.testing import assert_array_equal

from noisy_sed.clips import Source
from noisy_sed.data.embedding_pairing import agrees_beyond_chance, attach_embeddings
from noisy_sed.data.sources.manifest import ManifestOptions, read_manifest
from noisy_sed.errors import InputError

RNG = np.random.default_rng(0)
LABELS = RNG.integers(4, size=80)
VECTORS = np.float32(RNG.normal(size=(4, 16))[LABELS] + RNG.normal(size=(80, 16)))


@pytest.fixture
def pair_vectors(tmp_path):
    def attach_to_rows(file_name, order, row_format="{index}.wav,{label},,"):
        rows = (row_format.format(index=index, label=LABELS[index], end=index + 0.5) for index in order)
        (path := tmp_path / "clips.csv").write_text("\n".join(["path,label,start_s,end_s", *rows]))
        source = Source("clips.csv", read_manifest(path, options=ManifestOptions(needs_audio=False)))
        return [clip.vector for clip in attach_embeddings(source, str(tmp_path / file_name), tmp_path / "cache").clips]

    np.save(tmp_path / "v.npy", VECTORS)
    return attach_to_rows


def test_sorted_manifest_is_an_error_and_does_not_block_the_right_order(pair_vectors):
    with pytest.raises(InputError, match=r"v\.npy .* only at chance.* sorted.*\.npz"):
        pair_vectors("v.npy", np.argsort(LABELS))
    assert_array_equal(pair_vectors("v.npy", range(80)), VECTORS)


def test_order_that_differs_from_the_recorded_one_is_an_error(pair_vectors):
    pair_vectors("v.npy", range(80))
    with pytest.raises(InputError, match=r"v\.npy .* another order.*\.npz"):
        pair_vectors("v.npy", [1, 0, *range(2, 80)])


def test_paths_with_time_ranges_match_in_any_order(pair_vectors, tmp_path):
    np.savez(tmp_path / "v.npz", embeddings=VECTORS, paths=[f"x/a.wav#t={index},{index}.5" for index in range(80)])
    order = np.argsort(LABELS)
    assert_array_equal(pair_vectors("v.npz", order, ".\\x\\a.wav,{label},{index},{end}"), VECTORS[order])


def test_takes_in_adjacent_rows_do_not_agree_with_sorted_labels():
    rng = np.random.default_rng(1)
    labels = np.repeat(rng.integers(5, size=100), 4)
    vectors = (
        np.repeat(rng.normal(size=(100, 32)), 4, 0) + rng.normal(size=(5, 32))[labels] + rng.normal(0, 0.1, (400, 32))
    )
    assert agrees_beyond_chance(vectors, np.where(rng.random(400) < 0.6, rng.integers(5, size=400), labels))
    assert not agrees_beyond_chance(vectors, np.sort(labels))
    assert not any(agrees_beyond_chance(vectors, rng.permutation(labels)) for _ in range(10))
