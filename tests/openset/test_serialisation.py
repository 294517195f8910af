import json
import sys

import numpy as np
import pytest

from noisy_sed import openset
from noisy_sed.errors import InputError


@pytest.mark.parametrize(
    ("root", "version", "message"),
    [
        ({"class": "Popen", "state": {}}, 1, "not a saved system"),
        ({"array": "pickled"}, 1, "not a saved system"),
        ({"detector": "this:s", "state": {}}, 1, "Unknown detector"),
        (None, 2, "expected format version 1 or lower, got 2"),
    ],
)
def test_load_creates_only_known_classes(root, version, message, tmp_path):
    description = json.dumps({"version": version, "root": root})
    np.savez(tmp_path / "system.npz", description=description, pickled=np.array([print], object))
    with pytest.raises(InputError, match=message):
        openset.load(tmp_path)
    assert "this" not in sys.modules


def test_truncated_file_raises_input_error(tmp_path):
    openset.save(openset.ClassMean().fit(np.eye(2)), path := tmp_path / "system.npz")
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match="corrupt"):
        openset.load(path)
