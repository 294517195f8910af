import io
import pickle
import struct
import zipfile

import kaldiio
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from noisy_sed import limits
from noisy_sed.errors import InputError
from noisy_sed.io.label_files import read_labels
from noisy_sed.io.vectors import read_vectors

IDS, LABELS = ["u1", "u2", "u3", "u4"], ["NA", "007", "NA", "None"]
VECTORS = np.array([[0, -1.5, 2.25], [0.5, 3, -4], [1e-3, 2, 7.5], [8, 9.5, 1]])
FINITE_FLOATS = st.floats(-(2.0**90), 2.0**90, width=32)


def format_table(header, row, separator=","):
    lines = [
        row.format(i=i, l=label, v=separator.join(f"{x:g}" for x in v))
        for i, label, v in zip(IDS, LABELS, VECTORS, strict=True)
    ]
    return "\n".join([header, *lines] if header else lines) + "\n"


CSV = format_table("id,label,v0,v1,v2", "{i},{l},{v}")
FRAME = pd.DataFrame(VECTORS).assign(label=LABELS, id=IDS)
LAYOUTS = {
    "csv": CSV,
    "nist": format_table("segment\tsecs\tlanguage\ta\tb\tc", "{i}\t3.5\t{l}\t{v}", "\t"),
    "nist, short header": format_table("ivectorid duration language values", "{i}\t3.5\t{l}\t{v}", "\t"),
    "nist, no header": format_table("", "{i}\t3.5\t{l}\t{v}", "\t"),
    "spaces": format_table("", "{i}  {l} {v} ", " "),
    "spaces, under a title of one word": "Vectors\n"
    + FRAME[["id", "label", 0, 1, 2]].to_csv(sep=" ", header=False, index=False),
    "label last": format_table("", "{i},{v},{l}"),
    "other order and case": format_table("Language,V0,V1,V2,Notes,ID", "{l},{v},fine,{i}"),
    "excel": "\ufeffMy vectors;;;;\r\n;;;;\r\n" + CSV.replace(",", ";").replace(".", ",").replace("\n", ";;\r\n"),
    "title with a number": "Exported,2024\n\n" + CSV,
    "from the second column": "".join(f",{line}" for line in CSV.splitlines(True)),
    "label among the numbers": FRAME.add_prefix("v")
    .rename(columns={"vid": "id", "vlabel": "label"})[["id", "v0", "label", "v1", "v2"]]
    .to_csv(index=False),
    "pandas": FRAME.to_csv(),
    "pandas, columns shuffled": FRAME[[2, "id", 0, "label", 1]]
    .rename(columns={n: f"v{n}" for n in range(3)})
    .to_csv(index=False),
    "a list in a cell": format_table("id,label,vector", '{i},{l},"[{v}]"', ", "),
}


def write_file(directory, content, name="vectors.csv"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


def save_to_bytes(save, *args, **kwargs):
    save(file := io.BytesIO(), *args, **kwargs)
    return file.getvalue()


def build_npy_header(shape, dtype="<f8"):
    return save_to_bytes(np.lib.format.write_array_header_1_0, {"descr": dtype, "fortran_order": False, "shape": shape})


def build_zip(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return file.getvalue()


def assert_matches_sample(vector_set):
    assert (vector_set.ids, vector_set.labels.tolist()) == (IDS, LABELS)
    np.testing.assert_allclose(vector_set.vectors, VECTORS, rtol=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_text_layout_is_inferred(layout, tmp_path):
    assert_matches_sample(read_vectors(write_file(tmp_path, LAYOUTS[layout]), labelled=True))


@pytest.mark.parametrize("placeholder", ["", "-", "NA", "nan", "0", "-1"])
def test_nist_layout_accepts_any_label_placeholder(placeholder, tmp_path):
    vector_set = read_vectors(
        write_file(tmp_path, format_table("a\tb\tc", f"{{i}}\t3.5\t{placeholder}\t{{v}}", "\t")), dimensions=3
    )
    assert (vector_set.ids, vector_set.vectors.tolist()) == (IDS, VECTORS.tolist())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.npz", save_to_bytes(np.savez, vectors=VECTORS, ids=IDS)),
        ("a.npz", save_to_bytes(np.savez, vectors=VECTORS, paths=IDS, settings=np.array({"pickled": 1}))),
        ("a.npz", save_to_bytes(np.savez, **dict(zip(IDS, VECTORS, strict=True)))),
        ("a.ark", save_to_bytes(kaldiio.save_ark, dict(zip(IDS, VECTORS, strict=True)))),
        ("a.ark", save_to_bytes(kaldiio.save_ark, dict(zip(IDS, np.float32(VECTORS[:, None]), strict=True)))),
        ("a.ark", save_to_bytes(kaldiio.save_ark, dict(zip(IDS, VECTORS, strict=True)), text=True)),
        ("a.txt", format_table("", "{i}  [ {v} ]", " ")),
    ],
    ids=[
        "npz",
        "npz with other arrays",
        "npz by id",
        "ark",
        "ark of rows",
        "text ark",
        "text ark with a whole number first",
    ],
)
def test_format_reads_with_label_file(name, content, tmp_path):
    labels = write_file(tmp_path, "".join(reversed(format_table("", "{i} {l}").splitlines(True))), "utt2lang")
    assert_matches_sample(read_vectors(write_file(tmp_path, content, name), label_file=labels))


def test_kaldi_archive_spans_multiple_blocks(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(20, 4096))
    path = write_file(
        tmp_path, save_to_bytes(kaldiio.save_ark, {f"u{row}": vector for row, vector in enumerate(vectors)}), "a.ark"
    )
    np.testing.assert_array_equal(read_vectors(path).vectors, vectors)


def test_labels_are_read_for_npy_and_npz(tmp_path):
    path = write_file(tmp_path, save_to_bytes(np.save, VECTORS), "a.npy")
    for labels in (
        write_file(tmp_path, save_to_bytes(np.save, LABELS), "y.npy"),
        write_file(tmp_path, format_table("label", "{l}")),
    ):
        vector_set = read_vectors(path, label_file=labels)
        assert (vector_set.ids, vector_set.labels.tolist()) == (list("0123"), LABELS)
    assert_matches_sample(
        read_vectors(
            write_file(tmp_path, save_to_bytes(np.savez, X=VECTORS, y=LABELS, ids=IDS), "a.npz"), labelled=True
        )
    )


def test_labels_are_unicode_normalised(tmp_path):
    vector_set = read_vectors(write_file(tmp_path, "a,\u00e9,1.5\nb,e\u0301,2.5\n"), labelled=True)
    assert vector_set.labels.tolist() == ["\u00e9"] * 2


def test_directory_has_one_file_per_class(tmp_path):
    for name, content in {
        "en.ivec": "a 1 2\nb 3 4\n",
        "fi.ivec": "c 5 6\n",
        "README.txt": "Hi",
        "._en.ivec": "?",
    }.items():
        write_file(tmp_path, content, name)
    vector_set = read_vectors(tmp_path, labelled=True)
    assert (vector_set.ids, vector_set.labels.tolist(), vector_set.vectors[2].tolist()) == (
        list("abc"),
        ["en", "en", "fi"],
        [5, 6],
    )


@settings(max_examples=60)
@given(st.integers(1, 6), st.integers(1, 6), st.sampled_from(",;\t "), st.booleans(), st.booleans())
def test_pandas_output_round_trips(tmp_path_factory, rows, dimensions, separator, header, ids):
    vectors = np.random.default_rng(rows).normal(size=(rows, dimensions))
    frame = pd.DataFrame(vectors, [f"u{row}" for row in range(rows)]).add_prefix("x").rename_axis("id")
    vector_set = read_vectors(
        write_file(tmp_path_factory.getbasetemp(), frame.to_csv(sep=separator, header=header, index=ids))
    )
    np.testing.assert_array_equal(vector_set.vectors, vectors)
    assert vector_set.ids == [f"{'u' * ids}{row}" for row in range(rows)]


BINARY_WRITERS = {
    "a.npy": lambda vectors, ids: save_to_bytes(np.save, vectors),
    "a.npz": lambda vectors, ids: save_to_bytes(np.savez, vectors=vectors, ids=ids),
    "by_id.npz": lambda vectors, ids: save_to_bytes(np.savez_compressed, **dict(zip(ids, vectors, strict=True))),
    "a.ark": lambda vectors, ids: save_to_bytes(kaldiio.save_ark, dict(zip(ids, vectors, strict=True))),
}
SAMPLES = {name: save(VECTORS, IDS) for name, save in BINARY_WRITERS.items()}
SAMPLES |= {"a.csv": CSV.encode(), "a.txt": format_table("", "{i} [ {v} ]", " ").encode()}


def draw_corruptions(content):
    """Returns a strategy of random bytes, alone or overwriting, inserted in or truncating `content`."""

    def splice(start, removed_count, noise):
        return content[:start] + noise + content[start + (len(noise) if removed_count is None else removed_count) :]

    noise = st.binary(max_size=6) | st.text(' ,;"[]\n0.-e', max_size=6).map(str.encode)
    removed_counts = st.sampled_from([None, 0, len(content)])
    return st.binary() | st.builds(splice, st.integers(0, len(content)), removed_counts, noise)


def read_corrupt_files(read, content, path):
    """Returns the results of `read` for the corruptions of `content` that parse. Every error must name `path`."""
    results, errors = [], []

    @settings(max_examples=60)
    @given(draw_corruptions(content))
    def read_corruption(corrupt_content):
        path.write_bytes(corrupt_content)
        try:
            results.append(read(path))
        except InputError as error:
            assert path.name in str(error)
            errors.append(error)

    read_corruption()
    assert errors
    return results


@pytest.mark.parametrize("name", BINARY_WRITERS)
@given(hnp.arrays(st.sampled_from(["f4", "f8"]), hnp.array_shapes(min_dims=2, max_dims=2), elements=FINITE_FLOATS))
def test_binary_format_round_trips_exactly(name, tmp_path_factory, vectors):
    ids = [str(row) for row in range(len(vectors))]
    vector_set = read_vectors(write_file(tmp_path_factory.getbasetemp(), BINARY_WRITERS[name](vectors, ids), name))
    assert (vector_set.ids, vector_set.vectors.tolist()) == (ids, vectors.tolist())


@pytest.mark.parametrize("name", SAMPLES)
def test_corrupt_vector_file_is_valid_or_raises_input_error(name, tmp_path):
    np.testing.assert_array_equal(read_vectors(write_file(tmp_path, SAMPLES[name], name)).vectors, VECTORS)
    vector_sets = read_corrupt_files(read_vectors, SAMPLES[name], tmp_path / name)
    assert vector_sets
    for vector_set in vector_sets:
        assert len(set(vector_set.ids)) == len(vector_set.vectors) > 0
        assert np.isfinite(vector_set.vectors).all()


def test_corrupt_label_file_is_complete_or_raises_input_error(tmp_path):
    content = format_table("id,label", "{i},{l}").encode()
    assert read_labels(write_file(tmp_path, content), IDS).tolist() == LABELS
    label_arrays = read_corrupt_files(lambda path: read_labels(path, IDS), content, tmp_path / "labels.csv")
    assert {len(labels) for labels in label_arrays} == {len(IDS)}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.replace(",2.25", ""), "line 2: expected 5 columns, got 4"),
        ("a.csv", CSV.replace("7.5", "7.5,1"), "line 4: expected 5 columns, got 6"),
        ("a.csv", format_table("", "{i},{l},{v}").replace(",-1.5,2.25", ""), "line 1: expected 5 columns, got 3"),
        ("a.csv", CSV.replace("-4", "nan"), "line 3: .*NaN"),
        ("a.csv", CSV.replace("-4", "1e999"), "line 3: .*infinity"),
        ("a.csv", CSV.replace("-1.5", "#N/A"), "line 2, column v1: expected a number, got '#N/A'"),
        ("a.csv", CSV.replace("u3", "u1"), "line 4: duplicate id 'u1', first used at .*line 2"),
        ("a.csv", CSV.replace("None", "na"), "line 5: the label 'na' is spelt 'NA'"),
        ("a.csv", CSV.replace("None", ""), "line 5: the label is missing"),
        ("a.csv", format_table("id,label,v0,v1,v2,speaker", "{i},{l},{v},4"), "column 'speaker' is ambiguous"),
        ("a.csv", "id;label;v0;v1\na;x;1,234;5\nb;y;6;7\n", "decimal or a thousands separator"),
        ("a.csv", format_table("", "{i},{v}"), "has no labels"),
        ("a.csv", format_table("", "{i},{l},{v},1.5"), "line 1: expected 3 dimensions, as in training, got 4"),
        ("a.csv", "id,label,v0\n", "no numeric rows"),
        ("a.csv", "", "no numeric rows"),
        ("a.csv", "a " + "0.5 " * 5000, "limit is 4,096"),
        (
            "a.csv",
            format_table("", "{i},{l},{v}").replace("NA", "1"),
            "column '2' is ambiguous.* as the id or label",
        ),
        ("a.csv", "[ ]\n", "no numeric rows"),
        ("a.scp", "a cat x |", "Pass the .ark"),
        ("a.npy", save_to_bytes(np.save, VECTORS)[:-8], "truncated"),
        (
            "a.npy",
            save_to_bytes(np.save, VECTORS).replace(b"(4, 3), }" + b" " * 10, b"(40000000000, 3), }"),
            "truncated",
        ),
        ("a.npy", build_npy_header((1, 5000), "u1") + bytes(5000), "5,000 dimensions, and the limit"),
        (
            "a.npz",
            build_zip("X.npy", build_npy_header((10**9, 400)) + bytes(10**5)),
            "expected 3,200,000,000,000 bytes",
        ),
        ("a.npz", build_zip("X.npy", build_npy_header((10**9, 400))), "truncated"),
        ("a.npz", build_zip("X.npy", build_npy_header((10**6 + 1, 1), "u1") + bytes(10**6 + 1)), "1,000,001 vectors"),
        ("a.ark", b"a \0BFV \4" + struct.pack("<i", 2**31 - 1) + bytes(8), "entry 1: the file is truncated"),
        ("a.ark", save_to_bytes(kaldiio.save_ark, {"a": np.ones((1000, 40))}), "entry 1: longer than one vector"),
        ("a.ark", save_to_bytes(kaldiio.save_ark, {"a": VECTORS[0]}) + bytes(10**6), "entry 2: longer than one vector"),
        ("a.ark", save_to_bytes(kaldiio.save_ark, {"a": np.ones(1)}) * 1_000_100, "1,000,... vectors"),
        ("a.npy", save_to_bytes(np.save, VECTORS[0]), "shape"),
        ("a.npy", save_to_bytes(np.save, VECTORS.astype(object)), "plain numbers"),
        ("a.npz", save_to_bytes(np.savez, X=VECTORS, y=np.array(LABELS, object)), "plain numbers"),
        ("a.npz", save_to_bytes(np.savez, X=VECTORS, y=np.full(4, 2**30, "u4").view("U1")), "y: .*corrupt"),
        ("a.npz", save_to_bytes(np.savez, a=VECTORS, b=VECTORS), "expected 1 matrix, got 2"),
        ("a.npz", save_to_bytes(np.savez, X=VECTORS, y=[1]), "expected shape .4., one per vector"),
        ("a.ark", save_to_bytes(kaldiio.save_ark, {"a": VECTORS[0]})[:-8], "entry 1: the file is truncated"),
        (
            "a.ark",
            save_to_bytes(kaldiio.save_ark, {"a": VECTORS[0], "b": np.ones(2)}),
            r"entry 2 \(b\): expected 3 dimensions, .* got 2",
        ),
        ("a.ark", save_to_bytes(kaldiio.save_ark, {"a": VECTORS[0]}) + b"b PKL" + pickle.dumps(VECTORS[1]), "entry 2"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_invalid_file_error_reports_location_and_cause(name, content, message, tmp_path):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_vectors(write_file(tmp_path, content, name), labelled=True, dimensions=3)


@pytest.mark.parametrize(("name", "limit"), [("MAX_VECTORS", 4), ("MAX_VECTOR_VALUES", 12)])
def test_limits_count_data_rows_before_parsing(name, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, name, limit)
    assert_matches_sample(read_vectors(write_file(tmp_path, LAYOUTS["excel"] + ";;;;\r\n\r\n"), labelled=True))
    with pytest.raises(InputError, match="5 vectors of 3 dimensions, and the limit is 4"):
        read_vectors(write_file(tmp_path, CSV.replace("-1.5", "bad") + "u5,NA,1,2,3\n"))


@pytest.mark.parametrize(
    "content",
    [
        format_table("", "{i}\t{l}\tprogress"),
        format_table("segment\ttongue\tsubset", "{i}\t{l}\tprogress"),
        format_table("Answers\n\nLanguage;ID", "{l};{i}"),
        FRAME[["id", "label"]][::-1].to_csv(),
        format_table("", "{l},{i}"),
        format_table("truth,recording", "{l},{i}"),
        format_table("Answers\nLanguage ID", "{l} {i}"),
        format_table("path,id,label", "x.wav,{i},{l}"),
        format_table("\ufeff;My key, 2024;\r\n;;\r\n;Label;", ";{l};"),
    ],
)
def test_label_file_layout_is_inferred(content, tmp_path):
    assert read_labels(write_file(tmp_path, content), IDS, set(LABELS)).tolist() == LABELS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("u2,007", "u9,007", "line 3: no vector has the id 'u9'"),
        ("u2,007", "u1,007", "line 3: duplicate id"),
        ("u2,007\n", "", "no label for 1 of the vectors:\n  u2"),
        ("007", "", "line 3: the label is missing"),
        ("007", "7", "line 3: the label '7' is not a training class"),
        ("None", "none", "line 5: .* spells it 'None'"),
    ],
)
def test_mismatched_label_file_raises_input_error(old, new, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_labels(write_file(tmp_path, format_table("id,label", "{i},{l}").replace(old, new)), IDS, set(LABELS))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label\na\nb\na\n", "expected 4 labels, .* got 3"),
        ("Answers\na\nb\na\nb\n", "add the header 'label' below"),
        ("pt br\nen gb\npt br\nen gb\n", "list of labels, quote them"),
        ("a\nb,c\na\nb\n", "line 2: expected 1 label, got 2 cells"),
        ("\n", "is empty"),
    ],
)
def test_ambiguous_label_list_raises_input_error(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_labels(write_file(tmp_path, content), IDS)


def test_labels_can_resemble_header_or_out_of_set(tmp_path):
    labels = ["target", "Out of set", "target", "Out of set"]
    path = write_file(tmp_path, "\n".join(labels))
    assert read_labels(path, IDS, set(labels)).tolist() == labels
    assert read_labels(path, IDS, {"target"}).tolist() == ["target", "out_of_set"] * 2
