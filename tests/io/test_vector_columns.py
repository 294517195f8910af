import re

import numpy as np
import pandas as pd
import pytest

from noisy_sed.errors import InputError
from noisy_sed.io.label_files import read_labels
from noisy_sed.io.vectors import read_vectors

ROW_COUNT = 20
VECTORS = np.random.default_rng(0).normal(size=(ROW_COUNT, 4)).round(3)
IDS, LABELS = [f"u{row}" for row in range(ROW_COUNT)], ["a", "b"] * 10
NUMBERED, NAMED = ["v0", "v1", "v2", "v3"], ["zcr", "onset_strength", "centroid", "f0"]
METADATA = {
    "start": np.arange(ROW_COUNT) * 1.5,
    "end": np.arange(ROW_COUNT) * 1.5 + 3,
    "duration": np.linspace(9, 1, ROW_COUNT),
    "fold": np.arange(ROW_COUNT) % 5,
    "age": np.tile([31.5, 20.25], 10),
    "target": np.arange(ROW_COUNT) % 2,
    "classID": np.arange(ROW_COUNT) % 2,
    "Sprecher": np.arange(ROW_COUNT) % 7,
    "t0": np.arange(ROW_COUNT) * 0.96,
    "Begin Time (s)": np.tile([7.25, 0.5], 10),
    "gender": ["m", "m", "f", "f"] * 5,
    "date": ["2024 01 02"] * ROW_COUNT,
}
CELL_FORMATS = {
    "commas": lambda vector: ",".join(map(str, vector)),
    "spaces": lambda vector: " ".join(map(str, vector)),
    "semicolons": lambda vector: ";".join(map(str, vector)),
    "decimal commas": lambda vector: " ".join(map(str, vector)).replace(".", ","),
    "list": lambda vector: str(vector.tolist()),
    "tuple": lambda vector: str(tuple(vector.tolist())),
    "list of NumPy scalars": lambda vector: str(list(vector)),
    "wrapped str": lambda vector: np.array2string(vector, max_line_width=20),
    "repr": lambda vector: repr(np.float32(vector)),
}


def build_frame(names=NUMBERED, **columns):
    return pd.DataFrame({"id": IDS, **columns, **dict(zip(names, VECTORS.T, strict=True))})


@pytest.fixture
def read(tmp_path):
    def read_content(content, name="a.csv", **options):
        (tmp_path / name).write_text(content if isinstance(content, str) else content.to_csv(index=False), "utf-8")
        return read_vectors(tmp_path / name, **options)

    return read_content


def assert_is_clean(vector_set, labels=LABELS):
    np.testing.assert_array_equal(vector_set.vectors, VECTORS)
    assert vector_set.ids == IDS
    assert vector_set.labels is None or vector_set.labels.tolist() == labels


@pytest.mark.parametrize("names", [NUMBERED, NAMED, ["tempo", *NAMED[1:]], ["125", "250", "500", "1000"]])
def test_certain_layout_requires_no_option(names, read):
    frame = build_frame(names, label=LABELS, **{name: METADATA[name] for name in ("start", "end", "target", "gender")})
    assert_is_clean(read(frame, labelled=True))
    assert_is_clean(read(frame[["id", names[0], "label", *names[1:]]].to_csv(), labelled=True))


@pytest.mark.parametrize("names", [NUMBERED, NAMED])
@pytest.mark.parametrize("name", ["age", "Sprecher", "t0", "date", "Begin Time (s)"])
def test_possible_metadata_column_must_be_specified(names, name, read):
    frame = build_frame(names, **{name: METADATA[name]})
    with pytest.raises(InputError, match=f"'{re.escape(name)}'.* is ambiguous.*data.columns.ignored"):
        read(frame)
    assert_is_clean(read(frame, ignored_columns=[name]))
    assert_is_clean(read(frame, dimension_columns=["v*"] if names == NUMBERED else names))


def test_specified_dimension_can_have_metadata_name(read):
    names = ["duration", "key", "age", "target"]
    assert_is_clean(read(build_frame(names, label=LABELS), labelled=True, dimension_columns=names))


@pytest.mark.parametrize(
    ("columns", "label_column"),
    [
        ({"speaker": METADATA["gender"], "species": LABELS}, "species"),
        ({"duration": METADATA["duration"], "species": LABELS}, "Species"),
        ({"classID": METADATA["classID"], "class": LABELS}, "class"),
    ],
)
def test_uncertain_label_column_must_be_specified(columns, label_column, read, tmp_path):
    with pytest.raises(InputError, match=r"data\.columns\.label"):
        read(build_frame(**columns), labelled=True)
    assert_is_clean(read(build_frame(**columns), labelled=True, label_column=label_column))
    pd.DataFrame({"id": IDS, "site": METADATA["gender"], **columns}).to_csv(path := tmp_path / "labels.csv")
    with pytest.raises(InputError, match=r"data\.columns\.label"):
        read_labels(path, IDS)
    assert_is_clean(read(build_frame(), label_file=path, label_column=label_column))


def test_columns_without_header_are_specified_by_number(read):
    text = build_frame(code=METADATA["target"]).to_csv(header=False, index=False)
    with pytest.raises(InputError, match="column '2' is ambiguous"):
        read(text)
    assert_is_clean(read(text, labelled=True, label_column="2"), ["0", "1"] * 10)
    assert_is_clean(read(text, label_column="2", dimensions=4))
    assert_is_clean(read(build_frame().to_csv(header=False, index=False), label_column="2", dimensions=4))


def test_duration_before_signed_values_without_header_must_be_specified(read):
    text = build_frame(duration=METADATA["duration"]).to_csv(header=False, index=False)
    with pytest.raises(InputError, match="column '2' is ambiguous"):
        read(text)
    assert_is_clean(read(text, ignored_columns=["2"]))


def test_named_dimensions_are_matched_by_name(read, tmp_path):
    frame = build_frame(NAMED)
    assert_is_clean(read(frame[frame.columns[::-1]].rename(columns=str.upper), dimension_names=NAMED))
    with pytest.raises(InputError, match=r"'zcr' is missing\n  'flux' is extra"):
        read(frame.rename(columns={"zcr": "flux"}), dimension_names=NAMED)
    frame[:10].to_csv(tmp_path / "a.csv", index=False)
    frame[10:][frame.columns[::-1]].to_csv(tmp_path / "b.csv", index=False)
    assert_is_clean(read_vectors(tmp_path))


@pytest.mark.parametrize("cell_format", CELL_FORMATS)
def test_vector_in_one_cell_is_read(cell_format, read):
    cells = list(map(CELL_FORMATS[cell_format], VECTORS))
    frame = pd.DataFrame({"file": IDS, "start": METADATA["start"], "embedding": cells, "label": LABELS})
    assert_is_clean(read(frame, labelled=True))


@pytest.mark.parametrize("statistic", ["sum", "mean"])
@pytest.mark.parametrize("name", ["Total", "Gesamt", None])
def test_summary_row_raises_input_error(statistic, name, read):
    frame = build_frame()
    frame.loc[ROW_COUNT] = [name, *getattr(VECTORS, statistic)(axis=0).round(2)]
    with pytest.raises(InputError, match=r"line 22: .*Remove"):
        read(frame if name else frame[NUMBERED])


@pytest.mark.parametrize(
    "keys", [["1_2", "1e5", "nan"], ["1", "2", "3"], ["7", "3", "0.5"], ["a,b", 'c;"d', "e,f"], ["id", "Total", "#"]]
)
@pytest.mark.parametrize(("name", "line"), [("a.txt", "{} [ {} ]\n"), ("a.ark", "{} {}\n")])
def test_first_token_of_kaldi_entry_is_key(keys, name, line, read):
    vector_set = read("".join(line.format(key, f"{row} 1 2") for row, key in enumerate(keys)), name)
    assert (vector_set.ids, vector_set.vectors.tolist()) == (keys, [[row, 1, 2] for row in range(3)])


@pytest.mark.parametrize("value", ["1_2", "\uff11\uff12", "\u0663.5", "infinity", "nan", "...", "0x10"])
@pytest.mark.parametrize("text", ["id,v0,v1\na,1.5,2\nb,3.5,{}\nc,5,6\n", "\na [ 1.5 2 ]\nb [ 3.5 {} ]\n"])
def test_value_that_is_not_decimal_number_raises_input_error(value, text, read):
    with pytest.raises(InputError, match="line 3"):
        read(text.format(value))


def test_label_file_matches_numeric_ids_as_text(tmp_path):
    (path := tmp_path / "utt2lang").write_text("12 2\n1_2 1\nnan 3\n012 1\n")
    assert read_labels(path, ["1_2", "12", "012", "nan"]).tolist() == ["1", "2", "1", "3"]


def test_savetxt_header_names_dimensions(tmp_path):
    np.savetxt(tmp_path / "a.txt", VECTORS, header=" ".join(NAMED))
    vector_set = read_vectors(tmp_path / "a.txt")
    assert (vector_set.dimension_names, vector_set.vectors.tolist()) == (NAMED, VECTORS.tolist())


def test_random_layout_is_exact_or_raises_input_error_that_options_resolve(read):
    rng, error_count = np.random.default_rng(0), 0
    for _ in range(300):
        if is_packed := rng.random() < 0.3:
            dimensions = {"embedding": list(map(CELL_FORMATS[rng.choice(list(CELL_FORMATS))], VECTORS))}
        else:
            dimensions = dict(zip([NUMBERED, NAMED, list("0123")][rng.integers(3)], VECTORS.T, strict=True))
        id_name, label_name = str(rng.choice(["id", "File", "utt_id"])), str(rng.choice(["label", "species"]))
        # Without a column named label, one named target is the label.
        metadata_names = [name for name in METADATA if label_name == "label" or name not in ("target", "classID")]
        metadata = {str(name): METADATA[name] for name in rng.choice(metadata_names, rng.integers(4), replace=False)}
        frame = pd.DataFrame({id_name: IDS, label_name: LABELS, **metadata, **dimensions})
        text = frame[rng.permutation(frame.columns)].to_csv(sep=rng.choice(list(",;\t")), index=rng.random() < 0.3)
        options = {"labelled": True, "dimension_names": None if is_packed else list(dimensions)}
        try:
            vector_set = read(text, labelled=True)
        except InputError:
            error_count += 1
        else:
            order = (
                np.argsort([list(dimensions).index(name) for name in vector_set.dimension_names])
                if not is_packed
                else slice(None)
            )
            np.testing.assert_array_equal(vector_set.vectors[:, order], VECTORS)
            assert (vector_set.ids, vector_set.labels.tolist()) == (IDS, LABELS)
        assert_is_clean(read(text, **options, label_column=label_name, ignored_columns=list(metadata)))
    assert 100 < error_count < 250
