import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from noisy_sed import limits
from noisy_sed.errors import InputError
from noisy_sed.io import tables

RECORDS = [{"path": "a b.wav", "label": "NA"}, {"path": "é,2.wav", "label": "007"}]


@pytest.fixture
def write_table(tmp_path):
    def write_content(content):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "t.csv"

    return write_content


@pytest.mark.parametrize(
    "content",
    [
        'path,label\na b.wav,NA\n"é,2.wav",007\n',
        "\ufeffPath;LABEL\r\na b.wav;NA\r\né,2.wav;007",
        "sep=;\npath;label\n\u202aa b.wav;NA\u200b\né,2.wav;007",
        '"path","label"\n"a b.wav","NA"\n"é,2.wav","007"\n',
        "label\tpath\rNA\ta b.wav\r007\té,2.wav\r",
        'My clips\n\npath, label\n,\n a b.wav , NA\n"é,2.wav", 007,,\n\n',
    ],
)
def test_equivalent_formats_give_same_records(content, write_table):
    assert [record for _, record in tables.read_records(write_table(content), ["path"])] == RECORDS


@pytest.mark.parametrize(
    ("content", "expected_rows"),
    [
        ("a;0,5\n\nb;1,5\n", [(1, ["a", "0,5"]), (3, ["b", "1,5"])]),
        ("a,b 1\nc  2\nd 3\n", [(1, ["a,b", "1"]), (2, ["c", "2"]), (3, ["d", "3"])]),
        ("A320\nBoeing 737 800\n", [(1, ["A320"]), (2, ["Boeing 737 800"])]),
        ("path\na b.wav\n", [(1, ["path"]), (2, ["a b.wav"])]),
    ],
)
def test_read_rows_detects_delimiter_and_reports_line_numbers(content, expected_rows, write_table):
    assert list(tables.read_rows(write_table(content))) == expected_rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path\né".encode("latin-1"), "line 2: this is not UTF-8"),
        ("path\na".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ('path,label\n"a,b\n', "line 2: .*quotes"),
        ("path,label\na,b,c\n", "line 2: expected at most 2 cells.*got 3"),
        ("path,Path\n", "more than one column"),
        ("file,label\n", "no header row"),
        ("path\n" + "a," * tables.MAX_LINE_LENGTH, "line 2: longer than the limit"),
    ],
    ids=range(7),
)
def test_invalid_table_raises_input_error(content, message, write_table):
    with pytest.raises(InputError, match=f"t.csv.*{message}"):
        tables.read_records(write_table(content), ["path"])


@given(st.lists(st.text("a=+-@'\",;|é 1", max_size=6).map(str.strip), min_size=1, max_size=4))
def test_written_cells_round_trip_and_formulas_are_escaped(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    tables.write_rows(path, ["text", "number"], [(cell, -1.5) for cell in cells])
    assert [row for _, row in tables.read_rows(path)][1:] == [[cell, "-1.5"] for cell in cells]
    assert not any(row[0].startswith(tuple("=+-@")) for row in csv.reader(path.read_text().splitlines()))


def test_unescaped_numbers_do_not_include_formulas():
    cells = ["-33.50", "+44", "-1e-3", "-", "-1+1", "-A1", "=1", "@1", "+e1"]
    encoded = tables.encode_rows(["cell"], [[cell] for cell in cells], escape_numbers=False).decode().split()
    assert encoded[1:] == ["-33.50", "+44", "-1e-3", "-", "'-1+1", "'-A1", "'=1", "'@1", "'+e1"]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        *((f"header{end}a{end}b{end}c{end}", {}) for end in ("\n", "\r\n", "\r")),
        ("title\nheader\na\n\n;;\nb\r\nc", {"first_line_number": 3}),
        (b"a \0B\n\n\nb \0B\n\nc \0B", {"row_marker": b"\0B"}),
    ],
)
def test_check_row_count_accepts_exactly_the_limit(content, options, write_table):
    tables.check_row_count(path := write_table(content), 3, "vectors", **options)
    with pytest.raises(InputError, match=r"t\.csv: 3 vectors, and the limit is 2"):
        tables.check_row_count(path, 2, "vectors", **options)


def test_row_limit_is_checked_before_parsing(write_table, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="3 rows, and the limit is 2"):
        tables.read_records(write_table(b"\0\na\nb\nc\n"), ["path"])


@pytest.mark.parametrize(("header", "cell", "has_mark"), [("path", "a", False), ("path", "é", True), ("ID", "a", True)])
def test_byte_order_mark_is_written_only_where_excel_needs_it(header, cell, has_mark):
    assert tables.encode_rows([header], [[cell]]) == b"\xef\xbb\xbf" * has_mark + f"{header}\n{cell}\n".encode()
