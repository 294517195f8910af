import os
import re

import pytest

from noisy_sed.errors import InputError
from noisy_sed.io import overwrite

SIGNATURE = re.compile(rb"path,label\n")


def test_link_to_input_is_not_a_valid_output(tmp_path):
    (input_path := tmp_path / "a.csv").touch()
    (link_path := tmp_path / "b.csv").symlink_to(input_path)
    overwrite.check_output_is_not_input(link_path, [tmp_path / "missing.csv"])
    with pytest.raises(InputError, match=r"b\.csv is one of the inputs"):
        overwrite.check_output_is_not_input(link_path, [input_path])


def test_only_absent_empty_or_matching_file_is_replaceable(tmp_path):
    overwrite.check_output_is_replaceable(path := tmp_path / "a.csv", SIGNATURE)
    for content in (b"", b"path,label\na.wav,dog\n"):
        path.write_bytes(content)
        overwrite.check_output_is_replaceable(path, SIGNATURE)
    path.write_bytes(b"title\npath,label\n")
    os.mkfifo(pipe_path := tmp_path / "pipe")
    for output_path, message in {path: "not an earlier", tmp_path: "a directory", pipe_path: "not a regular"}.items():
        with pytest.raises(InputError, match=f"{output_path.name} is {message}"):
            overwrite.check_output_is_replaceable(output_path, SIGNATURE)


def test_write_rows_backs_up_only_edited_output(tmp_path):
    for value in (1, 2):
        overwrite.write_rows(path := tmp_path / "a.csv", ["value"], [[value]])
    assert list(tmp_path.iterdir()) == [path]
    path.write_text("value\nedited\n")
    overwrite.write_rows(path, ["value"], [[3]])
    assert path.read_text() == "value\n3\n"
    assert [backup_path.read_text() for backup_path in tmp_path.glob("a_edited_*.csv")] == ["value\nedited\n"]
