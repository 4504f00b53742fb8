"""CSV files, Parquet files and data frames give the columns that pandas reads from them."""

import csv
import gzip
import io
import re
import sys

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from input_support import interrupt, resume

import ipu_ops
from ipu_ops import Dataset, errors
from ipu_ops.data import csv_rows, parquet_files

CLEAN = 'id,price,city,sold\n007,1.5,Zürich,3\n12,-2,"a, ""b""\nc",4\n345,1e3,,5\n'
COLUMNS = {
    "id": ["007", "12", "345"],
    "price": [1.5, -2.0, 1000.0],
    "city": ["Zürich", 'a, "b"\nc', ""],
    "sold": [3, 4, 5],
}


def columns(dataset):
    (batch,) = dataset.batch(10**6)
    return {name: column.tolist() for name, column in batch.items()}


@pytest.fixture
def write(tmp_path):
    def write(contents, name="données [1].csv"):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return tmp_path / name

    return write


def saved(separator=",", decimal=".", **options):
    out = io.StringIO()
    rows = [
        [i, str(p).replace(".", decimal), c, s]
        for i, p, c, s in zip(*COLUMNS.values(), strict=True)
    ]
    csv.writer(out, delimiter=separator, **options).writerows([COLUMNS, *rows])
    return out.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n,,,\n" + CLEAN.replace("\n12", '\n\n,,,\n  \n"","","",""\n12') + ",,,\n\n",
        "Sales of March\n\n" + CLEAN,
        "Sales of March,,,\n,In euros,,\n" + CLEAN,
        "\ufeffsep=;\r\n" + saved(";"),
        saved(";", ","),
        saved("\t"),
        saved("|"),
        saved(quoting=csv.QUOTE_ALL),
        pd.DataFrame(COLUMNS).to_csv(),
    ],
)
@pytest.mark.parametrize("wanted", [None, list(COLUMNS)])
def test_files_as_people_save_them(write, text, wanted):
    dataset = Dataset.from_csv(write(text), wanted)
    assert columns(dataset) == COLUMNS
    kinds = {name: spec.dtype for name, spec in dataset.element_spec.items()}
    assert kinds == {"id": object, "price": np.float64, "city": object, "sold": np.int64}


def test_files_may_differ_from_each_other(write, tmp_path):
    other = pd.DataFrame(COLUMNS).rename(columns=lambda x: f" {x.upper()}").assign(more=1)
    write("Sales, all of them\n" + CLEAN, "a.csv")
    write("sold,id,price,city\n", "b.csv")
    text = other.iloc[:, ::-1].to_csv(sep=";", decimal=",", index=False)
    write(gzip.compress(text.encode()), "c.csv.gz")
    write("", "_SUCCESS")
    for paths in (tmp_path, f"{tmp_path}/*.csv*", sorted(tmp_path.glob("*.csv*"))):
        assert columns(Dataset.from_csv(paths, COLUMNS)) == {k: v * 2 for k, v in COLUMNS.items()}


@pytest.mark.parametrize("text", ["a\n1\n2\n", "a,\n1,\n2,\n", "a\na;b\n1;x\n2;y\n"])
def test_one_column_is_not_taken_for_a_title(write, text):
    assert columns(Dataset.from_csv(write(text), ["a"])) == {"a": [1, 2]}


def test_options(write):
    path = write('1\t\t"é\tNA\n2\t0,5\t\t7\n'.encode("cp1252"))
    dataset = Dataset.from_csv(
        path,
        names=["a", "b", "c", "d"],
        types={"A": np.float16, "b": np.float32},
        defaults={"b": -1, "c": "none", "d": 0},
        decimal=",",
        quote=None,
        encoding="cp1252",
    )
    assert columns(dataset) == {"A": [1, 2], "b": [-1, 0.5], "c": ['"é', "none"], "d": [0, 7]}
    assert [x.dtype for x in dataset.element_spec.values()] == ["f2", "f4", "O", "i8"]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a;b\n1.234;x\n12;y\n", {"decimal": "."}, [1.234, 12]),
        ("a;b\n1.234;0.125\n", {}, [1.234]),
        ("a,b\n1.234,x\n", {}, [1.234]),
        (f"a,b\n{2**53 + 1},1\n,0\n", {"defaults": {"a": -1}}, [2**53 + 1, -1]),
        (f"a\n{2**53 + 1}\n", {"types": {"a": float}}, [2**53]),
        (f"a\n{2**60}\n1e30\n0.5\n", {}, [2**60, 1e30, 0.5]),
        ("Report;March;\na;b;c\n1,5;y;z\n", {"columns": ["a", "c"]}, [1.5]),
        ("a,b,\n1,x,note\n", {"columns": ["a", "b"]}, [1]),
        ("a,b,,\n1,x,,\n", {}, [1]),
        (",a,b\nfirst,1,x\nsecond,2,y\n", {}, [1, 2]),
    ],
)
def test_what_settles_a_doubt(write, text, options, expected):
    assert columns(Dataset.from_csv(write(text), **options))["a"] == expected


def test_a_key_is_spelled_as_the_caller_or_else_the_file_does(write):
    dataset = Dataset.from_csv(write("USER,ITEM\na,b\n"), types={"user": str})
    assert list(dataset) == [{"user": "a", "ITEM": "b"}]


def test_spaces_after_separators(write):
    dataset = Dataset.from_csv(write("a, b, c\n1, true, \n2, false, 3\n"), defaults={"c": 0})
    assert columns(dataset) == {"a": [1, 2], "b": [True, False], "c": [0, 3]}


def test_what_a_number_would_change_stays_text(write):
    path = write(f"long,flag,none\n{2**64},true,\n1,FALSE,\n")
    expected = {"long": [str(2**64), "1"], "flag": [True, False], "none": ["", ""]}
    assert columns(Dataset.from_csv(path)) == expected


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(*[st.text('a,;" \né', max_size=4)] * 2), max_size=8),
    st.sampled_from(",;\t"),
    st.integers(1, 20),
)
def test_any_text_survives_wherever_the_file_is_cut(tmp_path_factory, rows, separator, length):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    rows = [(*row, str(i)) for i, row in enumerate(rows)]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([tuple("abc"), *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_rows, "PIECE_LENGTH", length)
        dataset = Dataset.from_csv(path, types=dict.fromkeys("abc", str))
        assert [tuple(row.values()) for row in dataset] == rows


LONG = 'a,b,c\n1,"x\ny",0.5\n\n' + "2,z,1\n" * 10_001


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("1,z", "The row has 2 cells, but the header on line 1 has 3"),
        ("1,z,2,3", "The row has 4 cells"),
        ("oops,z,1", "'a' holds 'oops', which is not int64.*types="),
        ("1.5,z,1", "'a' holds '1.5'"),
        ("007,z,1", "leading zeros"),
        (f"{2**63},z,1", "not int64"),
        ('1,z,"1,5"', "decimal=','"),
        ("1,z,", "'c' has no value.*defaults="),
        ('1,"z,1\n2,z,1\n3,"z",1', 'starts with " but does not end'),
    ],
)
def test_a_bad_row_is_named(write, last, message):
    path = write(f"{LONG}{last}\n2,z,1\n")
    with pytest.raises(errors.InvalidArgumentError, match=f"line 10006: .*{message}") as caught:
        columns(Dataset.from_csv(path))
    assert str(caught.value).startswith(str(path))


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        (CLEAN, {"columns": ["id", "cost"]}, r"has no column 'cost'.*\['id', 'price'"),
        (CLEAN, {"types": {"cost": int}}, "has no column 'cost'"),
        ("a,a\n1,2\n", {}, "2 columns named 'a'"),
        ("", {}, "is empty"),
        ("1,x\n2,y\n", {}, "seems to be data.*`names`"),
        ("Sales, March\n" + CLEAN, {}, "the header on line 1 has 2.*`columns`"),
        ("Sales, March\na,b\n1,2\n3,4\n", {}, "line 1 is a title"),
        ("a;b\n1.234,5;1\n", {}, "mark between thousands"),
        ("a;b\n1,234;1\n", {}, "decimal=','"),
        ("a;b\nx;12\ny;1.234\nz;2.500\n", {}, r"line 3: .*may mean 1234.*decimal='\.'"),
        ("a\tb\nx\t-1.234\n", {"types": {"b": float}}, "may mean -1234"),
        ("a;b\n1,5;1.234\n", {}, "may mean 1234"),
        ("a;b\nx;1.234\n", {"types": {"b": int}}, "may mean 1234"),
        (f"a,b\n{2**53 + 1},1\n,0\n", {"defaults": {"a": np.nan}}, f"line 2: .*{2**53 + 1}.*round"),
        (f"a\n0.5\n-{2**53 + 1}.0\n", {}, "line 3: .*would round.*types="),
        ("Report;March;\na;b;c\nx;y;1,5\n", {}, "line 1: .*a title.*above 'c'.*`columns`"),
        ("Report,,March\na,b,c\nx,y,z\n", {}, "line 1: .*a title"),
        (",Report,March\na,b,c\n1,y,z\n", {}, "line 1: .*a title"),
        ("a,b\n1,1\n2,2\nthree,3\n", {}, "line 4: .*'three'"),
        ("a\n1e9\n", {"types": {"a": np.float16}}, "line 2: .*not float16"),
        ("a\n300\n", {"types": {"a": np.uint8}}, "line 2: .*not uint8"),
        (CLEAN.encode("cp1252"), {}, "not text in utf-8.*encoding="),
        (CLEAN.encode("utf-16"), {}, "not text in utf-8.*encoding="),
    ],
)
def test_a_bad_file_is_named(write, contents, options, message):
    path = write(contents)
    with pytest.raises(errors.InvalidArgumentError, match=f"{re.escape(str(path))}.*{message}"):
        columns(Dataset.from_csv(path, **options))


def test_every_file_is_checked_before_any_is_read(write, tmp_path):
    good = write(CLEAN)
    with pytest.raises(errors.InvalidArgumentError, match=r"b\.csv has no column 'city'"):
        Dataset.from_csv([good, write("id,price,sold\n", "b.csv")])
    with pytest.raises(errors.InvalidArgumentError, match=r"Cannot read .*c\.csv\.gz: .*ended"):
        Dataset.from_csv([good, write(gzip.compress(CLEAN.encode())[:-20], "c.csv.gz")])
    with pytest.raises(errors.InvalidArgumentError, match=r"d\.zip is an archive"):
        Dataset.from_csv([good, write(b"PK", "d.zip")])
    with pytest.raises(errors.NotFoundError, match=r"No file matches .*\*\.tsv"):
        Dataset.from_csv([good, tmp_path / "*.tsv"])
    with pytest.raises(errors.InvalidArgumentError, match=r"Cannot read .*\.csv: .*not a parquet"):
        Dataset.from_parquet(good)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"columns": "id"}, TypeError, "list of names"),
        ({"columns": ["id", "ID"]}, ValueError, "twice"),
        ({"columns": ["id"], "types": {"sold": int}}, ValueError, "has only"),
        ({"types": [int]}, TypeError, "dict"),
        ({"types": {"id": "words"}}, TypeError, "Use `str`"),
        ({"types": {"sold": int}, "defaults": {"sold": 0.5}}, ValueError, "0.5"),
        ({"defaults": {"city": 0}}, ValueError, "which is text"),
        ({"separator": ";;"}, ValueError, "one ASCII character"),
    ],
)
def test_bad_options(write, options, error, message):
    with pytest.raises(error, match=message):
        Dataset.from_csv(write(CLEAN), **options)


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"\.\[data\]"):
        Dataset.from_csv("any.csv")


def test_urls(tmp_path):
    root, frame = f"memory://{tmp_path.name}", pd.DataFrame(COLUMNS)
    for folder in "ab":
        frame.to_csv(f"{root}/{folder}/part.csv", index=False)
        frame.to_parquet(f"{root}/{folder}/part.parquet")
    twice = {name: values * 2 for name, values in COLUMNS.items()}
    dataset = Dataset.from_csv(f"{root}/*/*.csv")
    assert columns(dataset) == columns(Dataset.from_parquet(f"{root}/**/*.parquet")) == twice
    fsspec.filesystem("memory").rm(root, recursive=True)
    with pytest.raises(errors.NotFoundError, match=f"Cannot read {root}/a/part.csv"):
        columns(dataset)


@pytest.mark.parametrize("scheme", ["", "memory://"])
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_partitions_are_columns(tmp_path, kind, scheme):
    expected = {"n": [0, 1, 2, 3], "day": [1, 1, 2, 3], "city": ["a/é=", "a/é=", "007", ""]}
    table = pa.table(expected | {"city": [city or None for city in expected["city"]]})
    root, read = f"{scheme}{tmp_path}", getattr(Dataset, f"from_{kind}")
    store, key = fsspec.url_to_fs(root)
    options = {"partitioning": ["day", "city"], "partitioning_flavor": "hive", "filesystem": store}
    pyarrow.dataset.write_dataset(table, key, format=kind, **options)
    store.touch(f"{key}/_SUCCESS")
    for paths in (root, f"{root}/**/*.{kind}", [f"{root}/day={day}" for day in (1, 2, 3)]):
        assert columns(read(paths)) == expected
    assert columns(read(root, ["Day"], types={"Day": str}).skip(1)) == {"Day": ["1", "2", "3"]}
    assert columns(read(root, ["n"])) == {"n": expected["n"]}
    store.rm(key, recursive=True)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("more", "holds the folder 'more'.*pattern"),
        (".", "not in a folder `day=...`.*`columns`"),
        ("day=__HIVE_DEFAULT_PARTITION__", "'day' has no value.*defaults="),
        ("day=x", "day=x: The column 'day' holds 'x'"),
    ],
)
def test_a_bad_partition_is_named(tmp_path, other, message):
    for folder in ("day=1", "day=2", other):
        (tmp_path / folder).mkdir(exist_ok=True)
        pq.write_table(pa.table({"x": [1]}), tmp_path / folder / "a.parquet")
    with pytest.raises(errors.InvalidArgumentError, match=message):
        Dataset.from_parquet(tmp_path)


def test_parquet_does_not_round_integers(tmp_path):
    pq.write_table(pa.table({"id": np.float32([1])}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"id": [2, 2**24 + 1]}), tmp_path / "b.parquet")
    with pytest.raises(errors.InvalidArgumentError, match=f"row 2: .*{2**24 + 1}.*would round"):
        columns(Dataset.from_parquet(tmp_path))
    ids = pa.array([2**53 + 1], pa.decimal128(38, 0))
    pq.write_table(pa.table({"id": ids}), tmp_path / "c.parquet")
    assert columns(Dataset.from_parquet(tmp_path / "c.parquet")) == {"id": [2**53 + 1]}


BAGS = pd.DataFrame(
    {
        "tags": [["a"], ["b", None], None, ["c"], []],
        "ids": [[1], [2**60 + 1, 3], [], [4], []],
        "weights": [np.ones(n, np.float32) for n in (1, 2, 0, 1, 0)],
        "y": range(5),
    }
)


@pytest.fixture(params=["parquet", "frame", "series", "arrow"])
def bags(request, tmp_path):
    BAGS.to_parquet(tmp_path / "bags.parquet")
    if request.param == "parquet":
        return Dataset.from_parquet(tmp_path)
    convert = {"frame": pd.DataFrame, "series": dict, "arrow": pa.table}[request.param]
    return Dataset.from_tensor_slices(convert(BAGS))


def test_lists_of_different_lengths_are_padded(bags):
    first, last = bags.padded_batch(4, padding_values=-1)
    assert {name: (x.dtype, x.tolist()) for name, x in first.items()} == {
        "tags": (object, [["a", ""], ["b", ""], ["", ""], ["c", ""]]),
        "ids": (np.int64, [[1, -1], [2**60 + 1, 3], [-1, -1], [4, -1]]),
        "weights": (np.float32, [[1, -1], [1, 1], [-1, -1], [1, -1]]),
        "y": (np.int64, [0, 1, 2, 3]),
    }
    assert (last["tags"].tolist(), last["ids"].tolist()) == ([[""]], [[-1]])
    assert bags.element_spec["ids"].shape == (None,)


def test_lists_need_no_shapes_to_be_bucketed(bags):
    batches = bags.bucket_by_sequence_length(
        lambda row: len(row["tags"]), [1, 4], [2, 3, 1], pad_to_bucket_boundary=True
    )
    found = [(x["y"].tolist(), x["tags"].shape, x["weights"].shape) for x in batches]
    assert found == [([0, 1, 3], (3, 3), (3, 3)), ([2, 4], (2, 1), (2, 1))]


def test_resuming_among_lists(bags):
    def make():
        return bags.repeat().shuffle(7).padded_batch(2).map(lambda x: x["y"] + x["weights"].sum(1))

    place, following = interrupt(make, 11)
    assert resume(make, place) == following


def test_parquet_keeps_types_and_lists(tmp_path):
    table = pa.table(
        {
            "small": pa.array([1, None, 3], pa.int8()),
            "kind": pa.array(["x", None, "x"]).dictionary_encode(),
            "pair": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
            "tags": [["a"], None, ["b", "c"]],
        }
    )
    pq.write_table(table, tmp_path / "a.parquet")
    dataset = Dataset.from_parquet(tmp_path, defaults={"Small": -1})
    (batch,) = dataset.padded_batch(3)
    assert len(dataset) == 3
    assert {name: (x.dtype, x.tolist()) for name, x in batch.items()} == {
        "Small": (np.int8, [1, -1, 3]),
        "kind": (object, ["x", "", "x"]),
        "pair": (np.float32, [[1, 2], [3, 4], [5, 6]]),
        "tags": (object, [["a", ""], ["", ""], ["b", "c"]]),
    }


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"y": [1]}, "has no column 'x'"),
        ({"x": ["1"]}, "'x' is string, but it is int64 in the first"),
        ({"x": [1, 2, None, 4]}, "row 3: The column 'x' has no value"),
        ({"x": [1, 2, 3, 4.5]}, "row 4: The column 'x' holds 4.5"),
        ({"x": [{"a": 1}]}, "'x' is struct"),
    ],
)
def test_a_bad_parquet_file_is_named(tmp_path, second, message):
    pq.write_table(pa.table({"x": [1]}), tmp_path / "a.parquet")
    pq.write_table(pa.table(second), tmp_path / "b.parquet", row_group_size=2)
    with pytest.raises(errors.InvalidArgumentError, match=rf"b\.parquet.*{message}"):
        columns(Dataset.from_parquet(tmp_path))


@pytest.fixture
def numbered(tmp_path, monkeypatch):
    """The same 100 rows in two files of each format, which are read in many blocks."""
    monkeypatch.setattr(csv_rows, "PIECE_LENGTH", 150)
    monkeypatch.setattr(parquet_files, "_BLOCK_ROWS", 17)
    frame = pd.DataFrame({"n": range(100), "name": [f"row {n}" for n in range(100)]})
    for i, part in enumerate((frame[:60], frame[60:].iloc[:, ::-1])):
        part.to_csv(tmp_path / f"{i}.csv", index=False)
        part.to_parquet(tmp_path / f"{i}.parquet", row_group_size=25)
    return {
        "frame": lambda: Dataset.from_tensor_slices(frame),
        "csv": lambda: Dataset.from_csv(tmp_path / "*.csv"),
        "parquet": lambda: Dataset.from_parquet(tmp_path / "*.parquet"),
    }


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_files_shuffle_like_arrays(numbered, kind):
    files, arrays = (numbered[x]().shuffle(40, seed=1).repeat(2) for x in (kind, "frame"))
    assert columns(files) == columns(arrays)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize("position", [3, 14, 40])
def test_resuming_does_not_map_the_consumed_batches(numbered, kind, position):
    calls = []

    def numbers(batch):
        calls.append(1)
        assert batch["name"].tolist() == [f"row {n}" for n in batch["n"]]
        return batch["n"]

    def make():
        return numbered[kind]().shuffle(30).repeat().batch(7).map(numbers)

    place, following = interrupt(make, position)
    calls.clear()
    assert resume(make, place) == following
    assert len(calls) <= 8 + 15  # The first batches are compared, and some are read ahead.


def test_a_file_that_is_rewritten_is_not_misread(write, tmp_path):
    frame, parquet = pd.DataFrame({"a": [1], "b": [2]}), tmp_path / "a.parquet"
    frame.to_parquet(parquet)
    datasets = Dataset.from_csv(write("a,b\n1,2\n")), Dataset.from_parquet(parquet)
    write("b,a\n2,1\n")
    frame[["b", "a"]].to_parquet(parquet)
    for dataset in datasets:
        with pytest.raises(errors.InvalidArgumentError, match="has changed"):
            columns(dataset)


def test_a_longer_file_is_changed_data(write):
    def make():
        return Dataset.from_csv(path).map(lambda row: row["n"])

    text = "n\n" + "".join(f"{n}\n" for n in range(30))
    path = write(text)
    place, _ = interrupt(make, 20)
    write(text + "30\n")
    with pytest.warns(UserWarning, match="input has changed"):
        assert resume(make, place) == [0, 1, 2, 3, 4]


FRAME = pd.DataFrame(
    {
        "n": [1, 2**60 + 1],
        "x": np.float32([0.5, 2]),
        "text": ["a", None],
        "kind": pd.Categorical(["u", "v"]),
        "pair": [[1, 2], [3, 4]],
    }
)


@pytest.mark.parametrize(
    "convert", [pd.DataFrame, pa.Table.from_pandas, pa.RecordBatch.from_pandas]
)
def test_a_table_is_a_dict_of_columns(convert):
    table = convert(FRAME)
    expected = FRAME.to_dict("list") | {"text": ["a", ""]}
    for dataset in (
        Dataset.from_tensor_slices(table),
        Dataset.from_tensors(table).unbatch(),
        Dataset.from_generator(lambda: [(table, [0, 1])]).unbatch().map(lambda row, label: row),
        Dataset.range(1).map(lambda _: table).unbatch(),
    ):
        assert columns(dataset) == expected
        assert dataset.element_spec["x"].dtype == np.float32
    numbers = convert(FRAME[["x", "pair"]])
    assert ipu_ops.function(lambda t: t["x"] @ t["pair"])(numbers).tolist() == [6.5, 9]
    queue = ipu_ops.IPUInfeedQueue([numbers])
    assert ipu_ops.compile(lambda: next(queue)["x"].sum()) == [2.5]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pa.table({"n": [1, None]}), "'n' has missing values"),
        (pd.DataFrame({"n": pd.array([1, None])}), "'n' has missing values"),
        (pd.DataFrame({"n": [True, None]}), "'n' has missing values"),
        (pd.DataFrame([[1, 2]], columns=["n", "n"]), "different names"),
        (pa.table({"n": [[[1]], [[2, 3]]]}), "'n' differ in length"),
        (pd.DataFrame({"n": [[[1]], [[2, 3], [4]]]}), "'n' differ in length"),
        (pd.DataFrame({"n": [[1], [2, None]]}), "'n' has missing values"),
    ],
)
def test_a_table_that_arrays_cannot_hold(table, message):
    with pytest.raises(ValueError, match=message):
        Dataset.from_tensor_slices(table)
