import shutil
import tarfile

import pytest

from tests.compatibility.assertions import hash_files


@pytest.fixture(scope="session")
def extracted_directory(tmp_path_factory):
    from tests.compatibility.scenarios import ARCHIVE_DIRECTORY  # imports JAX, so it must follow pytest_configure

    directory = tmp_path_factory.mktemp("version_1")
    for path in ARCHIVE_DIRECTORY.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def writable_fixtures(extracted_directory, tmp_path, monkeypatch):
    """Changes the working directory to a new copy of the fixtures."""
    monkeypatch.chdir(shutil.copytree(extracted_directory, tmp_path / "version_1"))


@pytest.fixture
def read_only_fixtures(extracted_directory, monkeypatch):
    """Changes the working directory to the shared fixtures, and asserts that the test changes no file of a run."""
    monkeypatch.chdir(extracted_directory)
    digests = hash_files(extracted_directory / "runs")
    yield
    assert hash_files(extracted_directory / "runs") == digests
