import bz2
import csv
import gzip
import io
import lzma
import pickle
import subprocess
import sys
from compression import zstd
from datetime import datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tasksuite.core import errors
from tasksuite.core.errors import UsageError
from tasksuite.readers.column_parser import (
    infer_column_type,
    parse_names,
    parse_numbers,
    parse_texts,
    parse_timestamps,
)
from tasksuite.readers.table import convert_frame
from tasksuite.readers.table_reader import read_table

CLEAN = "site,age,dose\nZürich,34,1.5\nParis,,1200.25\nRome,51,-3\n"
TABLE = {"site": ["Zürich", "Paris", "Rome"], "age": ["34", "", "51"], "dose": ["1.5", "1200.25", "-3"]}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, name="data.csv", expected_columns=()):
        Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_table(Path(name), expected_columns=expected_columns)

    return read


def list_cells(table):
    return {column: list(parse_names(table, column)) for column in table.columns}


def write_workbook(path, merged=(), **tabs):
    book = openpyxl.Workbook()
    for name, rows in tabs.items():
        worksheet = book.create_sheet(name)
        for row in rows:
            worksheet.append(row)
        for cells in merged:
            worksheet.merge_cells(cells)
    book.save(path)
    return path


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", " | "),
    "sep line": "\ufeffsep=;\r\n" + CLEAN.replace(",", ";"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "nfd": CLEAN.replace("ü", "u\u0308"),
    "spaces and quotes": CLEAN.replace(",", ", ").replace("1.5", '"1.5"'),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n  \n"),
    "empty columns": "".join(f",{line.replace(',', ',,')},\n" for line in CLEAN.splitlines()),
    "title": "Doses by site\n\n" + CLEAN,
    "padded title": "Doses by site,,\n,,\n" + CLEAN,
    "title with a comma": "Doses, 2024\n" + CLEAN.replace(",", ";").replace(".", ","),
    "header's trailing separator": CLEAN.replace("dose", "dose,"),
    "rows' trailing separators": CLEAN.replace("\n", ",\n").replace("dose,", "dose"),
    "index": ",site,age,dose\n0,Zürich,34,1.5\n1,Paris,,1200.25\n2,,,\n3,Rome,51,-3\n",
    "index saved twice": ",Unnamed: 0,site,age,dose\n0,0,Zürich,34,1.5\n1,1,Paris,,1200.25\n2,2,Rome,51,-3\n",
    "repeated header": CLEAN.replace("Rome", "\ufeffsite,age,dose\nRome"),
}


@pytest.mark.slow
@pytest.mark.parametrize("expected_columns", [(), ("SITE", "dose"), ("site", "absent")])
@pytest.mark.parametrize("way", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, way, expected_columns):
    assert list_cells(read(SAVED[way], "data.CSV", expected_columns)) == TABLE


def test_expected_names_find_a_header_below_details_as_wide_as_it(read):
    assert list_cells(read("Exported,today,9:00\nsite,all,\n" + CLEAN, expected_columns=["site", "dose"])) == TABLE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,4,5\n6,7\n", r"data.csv, line 3: '3,4,5' should have 2 fields, but has 3. Quote"),
        ("a,b,c\n1,2,\n3,4,5,\n6,7,8\n", "line 3: .* but has 4"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "line 3: .* but has 2. Complete"),
        ("a,b\nx,y,z\nu,v,w\n", "line 2: .* but has 3"),
        ("a,b\n1\n2\n", "line 2: .* but has 1"),
        ('a,b\n1,2\n3,"open\n4,5\n', "line 3: a quote"),
        ('a,b\n"open,2\n"x",5\n', "line 2: a quote"),
        ('"a"\t"b"\n"x"\t"y"\n"z"\t"cut', "line 3: a quote"),
        ("a,b, a\n1,2,3\n", "Two columns of data.csv are called 'a'"),
        ("a,,c\nx,y,z\nu,v,w\n", "line 2: 'y' is in column 2, which has no name"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "line 4: 'Total' looks like a row of totals"),
        ("a,b,c\n,kg,(m)\nx,1,2\ny,3,4\nz,5,6\n", "line 2: 'kg' in column 'b'"),
        ("a,b\n1,2\ncafé,3\n".encode("cp1252"), "line 3: this is not UTF-8"),
        (CLEAN.encode("utf-16"), "line 1: .* UTF-8"),
        (b"PK\x03\x04\0\0", "line 1: a zero byte"),
        ("", "data.csv is empty"),
        ("\ufeff\n \n", "data.csv is empty"),
        ("a,b\n,\n", "no rows of data"),
    ],
)
def test_a_broken_file_is_refused(read, text, message):
    with pytest.raises(UsageError, match=message):
        parse_numbers(read(text), "b")


def test_rows_that_only_resemble_a_header_or_totals_stay(read):
    assert len(read("0,1\n0,1\n2,3\n")) == 2
    assert len(read("part,n\ntotal,1\nside,2\ntotal,3\n")) == 3


@pytest.mark.parametrize("name", ["x.xlsx", "x.XLS", "x.ods", "x.parquet"])
@pytest.mark.parametrize("content", [b"", CLEAN.encode(), b"PK\x03\x04 cut short"])
def test_a_damaged_file_is_refused(read, name, content):
    with pytest.raises(UsageError, match=f"{name} cannot be read"):
        read(content, name)


@pytest.mark.slow
def test_oversized_worksheet_is_rejected_before_its_cells_are_loaded(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = "x"
    book.active["AE1000000"] = "stray"
    book.save(tmp_path / "far.xlsx")
    with pytest.raises(UsageError, match="row 1,000,000 and column 31"):
        read_table(tmp_path / "far.xlsx")


def test_a_path_that_is_no_file_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "absent.csv"):
        with pytest.raises(UsageError, match=path.name):
            read_table(path)


def test_row_locations_are_physical_lines_rows_and_labels(read):
    table = read('Title\r\n\r\na,b\r\n"two\r\nlines",1\r\n,\r\nx,2\r\n')
    assert [table.describe_row(0), table.describe_row(1)] == ["data.csv, line 4", "data.csv, line 7"]
    assert parse_texts(table, "a") == ["two\nlines", "x"]
    book = write_workbook(Path("book.xlsx"), one=[[], [None, "Title"], [], [None, "a", "b"], [], [None, 1, 2]])
    assert read_table(book).describe_row(0) == "book.xlsx, row 6"
    frame = pd.DataFrame({"a": [1, None, 3]}, index=[7, 9, 11])
    frame.to_parquet("x.pq")
    assert convert_frame(frame).describe_row(1) == "the data frame, row 11"
    assert read_table(Path("x.pq")).describe_row(1) == "x.pq, row 3"


def test_columns_are_found_exactly_and_then_loosely(read):
    table = read("x,X, Label \n1,2,3\n")
    assert [table.find_column(name) for name in ("x", "X", "label ", "y")] == ["x", "X", "Label", None]
    with pytest.raises(UsageError, match=r"'lable' in data.csv. Did you mean 'Label'\? It has: 'x', 'X', 'Label'"):
        table.resolve_column("lable")
    with pytest.raises(UsageError, match="'39' and 60 more"):
        convert_frame(pd.DataFrame(np.ones((1, 100)))).resolve_column("y")


@pytest.mark.parametrize("name", ["q.csv", "q.txt", "q"])
def test_one_column_keeps_its_commas(read, name):
    table = read('text\n"Lost, stolen"\nWhy, though; why?\nWell, no\n', name, ["text", "label"])
    assert list_cells(table) == {"text": ["Lost, stolen", "Why, though; why?", "Well, no"]}
    assert list(parse_numbers(read("x\n1,5\n2,5\n", name), "x")) == [1.5, 2.5]


@pytest.mark.parametrize(
    "cells", [['"Hi" she said', "b"], ['"never closed', "b"], ['"opens', 'a 5 inch disk, 5"'], ['a "b" c', '5" disk']]
)
def test_stray_quotes_between_tabs_are_text(read, cells):
    table = read("text\tlabel\n" + "".join(f"{cell}\tx\n" for cell in cells), "data.tsv")
    assert list_cells(table) == {"text": cells, "label": ["x", "x"]}


def test_a_very_long_cell_reads_and_leaves_the_limit_alone(read):
    limit = csv.field_size_limit()
    long = "1" * 10**6 + "x"
    assert parse_texts(read(f"text,label\n{long},a\n"), "text") == [long]
    assert csv.field_size_limit() == limit


@pytest.mark.slow
@given(
    rows=st.lists(st.lists(st.text('ab ,;\t|"\né', max_size=6), min_size=3, max_size=3), min_size=1, max_size=6),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, rows, separator, quoting):
    assume(separator != "\t" or all("".join(row).count("\t") < 3 for row in rows))  # Or its lines may be whole rows.
    rows = [[*row, "k"] for row in rows]
    text = io.StringIO()
    path = tmp_path_factory.getbasetemp() / "written.csv"
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([list("wxyz"), *rows])
    path.write_bytes(text.getvalue().encode())
    table = read_table(path, expected_columns=["z"])
    assert [parse_texts(table, column) for column in "wxyz"] == [
        [row[item].strip() for row in rows] for item in range(4)
    ]


@pytest.mark.slow
def test_every_format_gives_the_same(tmp_path):
    rng = np.random.default_rng(0)
    rows = 600
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=rows).round(5),
            "count": np.where(rng.random(rows) < 0.1, np.nan, rng.integers(0, 9, rows)),
            "flag": rng.random(rows) < 0.5,
            "day": pd.to_datetime(rng.integers(0, 20000, rows), unit="D"),
            "stamp": pd.to_datetime(rng.integers(0, 10**5, rows) * 21600, unit="s"),
            "label": rng.choice(["NA", "a, b", 'say "é"\nagain', "007", ""], rows),
            "nothing": np.nan,
        }
    )
    frame.to_csv(tmp_path / "t.csv")
    frame.to_csv(tmp_path / "t.tsv", sep="\t", index=False)
    frame.to_csv(tmp_path / "t.txt", sep=";", decimal=",")
    frame.to_excel(tmp_path / "t.xlsx")
    frame.to_parquet(tmp_path / "t.parquet")
    expected = convert_frame(frame)
    kinds = ["number", "number", "number", "date", "date", "category", "empty"]
    for table in (expected, *map(read_table, tmp_path.iterdir())):
        table = pickle.loads(pickle.dumps(table))
        assert [infer_column_type(table, column) for column in table.columns] == kinds
        assert list_cells(table) == list_cells(expected)
        assert all(parse_texts(table, column) == parse_texts(expected, column) for column in frame)
        for column in ("x", "count", "flag", "nothing"):
            assert_array_equal(parse_numbers(table, column), frame[column].astype(float))
        for column in ("day", "stamp"):
            assert_array_equal(parse_timestamps(table, column), [item.timestamp() for item in frame[column]])


def test_the_worksheet_is_the_named_one_or_the_only_one_that_fits(tmp_path):
    path = write_workbook(
        tmp_path / "b.xlsx", Notes=[["note"], ["hi"]], Old=[["x", "y"], [1, 2]], New=[["x", "z"], [3, 4]]
    )
    assert list_cells(read_table(path, "old")) == {"x": ["1"], "y": ["2"]}
    assert list_cells(read_table(path, expected_columns=["X", "z"])) == {"x": ["3"], "z": ["4"]}
    with pytest.raises(UsageError, match=r"'Notes', 'Old', 'New'. Set family.tab"):
        read_table(path, expected_columns=["x"])
    with pytest.raises(UsageError, match="no worksheet 'Newer'"):
        read_table(path, "Newer")
    with pytest.raises(UsageError, match="is empty"):
        read_table(path, "Sheet")


def test_a_workbook_s_own_kinds_of_cell(tmp_path):
    rows = [
        ["group", 2024, "ratio", "when", "clock", "took"],
        ["a", 1.234, 1, datetime(1970, 1, 2), time(1, 30), timedelta(hours=25)],
        [None, "2,5", "#DIV/0!", "1970-01-03", None, timedelta(seconds=5)],
    ]
    table = read_table(write_workbook(tmp_path / "b.xlsx", merged=["A2:A3"], one=rows))
    assert list(parse_names(table, "group")) == ["a", "a"]
    values = [parse_timestamps(table, column) for column in ("2024", "when", "clock", "took")]
    assert_array_equal(values, [[1.234, 2.5], [86400, 172800], [5400, np.nan], [90000, 5]])
    with pytest.raises(UsageError, match="row 3: '#DIV/0!' in column 'ratio'"):
        parse_numbers(table, "ratio")


def test_a_frame_s_index_names_and_types(tmp_path):
    frame = pd.DataFrame(
        {
            0: [1.5, 2.5],
            "id": pd.array([2**60 + 1, None], "Int64"),
            "price": [Decimal("1.250"), Decimal("3.000")],
            "raw": [b"a", None],
        },
        index=pd.Index(["p", "q"], name="who"),
    )
    expected = {"who": ["p", "q"], "0": ["1.5", "2.5"], "id": [str(2**60 + 1), ""], "price": ["1.25", "3"]}
    before = frame.copy()
    table = convert_frame(frame)
    pd.testing.assert_frame_equal(frame, before)
    frame.rename(columns=str).to_parquet(tmp_path / "x.parquet")
    frame.loc["p", 0] = 9.0
    assert list_cells(table) == list_cells(read_table(tmp_path / "x.parquet")) == expected | {"raw": ["a", ""]}


@pytest.mark.slow
def test_text_needs_neither_torch_nor_the_extra(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,2\n")
    script = (
        "import sys, pathlib; sys.modules.update(torch=None, pyarrow=None, python_calamine=None);"
        "from tasksuite.readers import column_parser as cells, table_reader as reader;"
        "assert cells.parse_numbers(reader.read_table(pathlib.Path(sys.argv[1])), 'b') == [2]"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "t.csv"], check=True)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.CSV.BZ2", "t.tsv.xz", "t.csv.zst", "t.jsonl.gz"])
def test_compressed_text_gives_the_same_cells(read, name):
    text = pd.DataFrame(TABLE).to_json(orient="records", lines=True) if "json" in name else CLEAN
    codec = {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstd}[name.lower().rpartition(".")[2]]
    content = codec.compress(text.encode())
    assert list_cells(read(content, name)) == TABLE
    for damaged in (content[:-9], text.encode()):
        with pytest.raises(UsageError, match=f"{name} cannot be decompressed"):
            read(damaged, name)


def test_missing_zstandard_module_is_a_usage_error(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "compression.zstd", None)
    with pytest.raises(UsageError, match="this Python build lacks Zstandard"):
        read(zstd.compress(CLEAN.encode()), "t.csv.zst")


def test_decompressed_size_is_limited(read, monkeypatch):
    monkeypatch.setattr(errors, "MAX_UNPACKED_BYTES", 2**20)
    with pytest.raises(UsageError, match="unpacks to over 1 MiB"):
        read(gzip.compress(b"x\n" + b"1\n" * 2**20), "t.csv.gz")
