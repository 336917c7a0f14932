"""A later table's column `x`, parsed under the format that was fitted on a first table."""

from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasksuite.core.errors import UsageError
from tasksuite.readers import column_parser
from tasksuite.readers.csv_reader import read_csv
from tasksuite.readers.table_schema import NumberFormat, TableSchema

GERMAN = "x;y\n0,5;a\n1,5;a\n1.200,5;b\n1.500,0;b"
SMALL_GERMAN = "x;y\n0,5;a\n1,5;a\n2,5;b"
POINTS = "x\n5\n10\n80\n90"
DAY_FIRST = "x\n31/01/2024\n15/06/2024"


def parse_later_table(first_text, later_text):
    first = read_csv("first.csv", first_text.encode(), ".csv", ())
    column = first.columns[0]
    is_date = column_parser.infer_column_type(first, column) == "date"
    column_format = column_parser.fit_column_format(first, column, is_date, np.arange(len(first)))
    schema = TableSchema(formats={column: column_format}, delimiter=first.delimiter)
    later = read_csv("later.csv", later_text.encode(), ".csv", ())
    later = later.apply_schema(TableSchema.model_validate_json(schema.model_dump_json()))
    parse = column_parser.parse_dates if is_date else column_parser.parse_numbers
    return parse(later, later.resolve_column(column)).tolist()


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        (GERMAN, "X\n1.250", [1250]),
        (GERMAN, "x\n1,250", [1.25]),
        (GERMAN, "x\n1.5", [1.5]),
        (GERMAN, "x\n1.5\n2.5\n3.5\n1.250", [1.5, 2.5, 3.5, 1.25]),
        (SMALL_GERMAN, "x,y\n1.250,a", [1.25]),
        ("x\n900.5\n2000.5", "x\n1,250", [1250]),
        (POINTS, "x\n85%", [85]),
        ("x\n0.05\n0.9", "x\n85%", [0.85]),
        ("x\n5%\n90%", "x\n85", [0.85]),
        ("x\n5%\n90%", "x\n0.85", [0.85]),
        ("x\n1 kg\n5 kg", "x\n500 g\n1 lb", [0.5, 0.45359237]),
        ("x\n1 kg\n5 kg", "x\n3", [3]),
        ("x\n20 °C\n25 °C", "x\n32 °F", [0]),
        ("mass (kg)\n1\n5", "mass (kg)\n3 kg", [3]),
        (POINTS, "x\n$12", [12]),
        ("x\nyes\nno", "x\n1\nfalse", [1, 0]),
    ],
)
def test_later_numbers_are_on_the_fitted_scale(first, later, expected):
    assert parse_later_table(first, later) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        (DAY_FIRST, "x\n01/02/2024", [(2, 1)]),
        ("x\n01/31/2024", "x\n01/02/2024", [(1, 2)]),
        (DAY_FIRST, "x\n2024-02-01\n3 May 2024", [(2, 1), (5, 3)]),
        (DAY_FIRST, "x\n1/13/2024\n1/14/2024\n1/15/2024\n1/2/2024", [(1, 13), (1, 14), (1, 15), (1, 2)]),
        (DAY_FIRST, "x\n45311\n45500", [(1, 20), (7, 27)]),
        (DAY_FIRST, "x\n20240120", [(1, 20)]),
        (DAY_FIRST, "x\n1705708800", [(1, 20)]),
        (DAY_FIRST, "x\n1705708800000", [(1, 20)]),
    ],
)
def test_later_dates_use_the_fitted_format(first, later, expected):
    assert parse_later_table(first, later) == [datetime(2024, *day, tzinfo=UTC).timestamp() for day in expected]


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        (GERMAN, "x,y\n1.250,a", "decimal mark or a thousands separator"),
        (GERMAN, "x\n1.5\n1.250", "decimal mark or a thousands separator"),
        (SMALL_GERMAN, "x\n1.250", "decimal mark or a thousands separator"),
        ("x\n900\n2000", "x\n1.250", "decimal mark or a thousands separator"),
        ("x\n0.5\n90", "x\n85%", "fraction or percentage points"),
        ("x\n0.2\n0.9", "x\n0.5%", "fraction or percentage points"),
        (POINTS, "x\n12 lb", "has the unit lb"),
        (POINTS, "x\nno", "not a number"),
        (POINTS, "x\n2024-01-31", "not a number"),
        ("x\n1 kg\n5 kg", "x\n3 m", "cannot be converted to kg"),
        ("x\n1 kg\n5 kg", "x\n2500", "has no unit, and is far from the fitted values in kg"),
        ("x\n$1\n$5", "x\n€3", r"cannot be converted to \$"),
        (DAY_FIRST, "x\n01.02.2024", "day or the month first"),
        (DAY_FIRST, "x\n1/13/2024\n1/2/2024", "day or the month first"),
        (DAY_FIRST, "x\n2024", "not a date"),
        (DAY_FIRST, "x\n10:30", "not of the fitted type"),
        ("x\n2024-01-31 10:00+02:00", "x\n2024-01-31 10:00", "has no time zone"),
        ("x\n2024-01-31 10:00", "x\n2024-01-31 10:00+02:00", "has a time zone"),
    ],
)
def test_later_cell_with_no_single_reading_is_refused(first, later, message):
    with pytest.raises(UsageError, match=rf"later.csv, line \d: .* in column 'x' .*{message}"):
        parse_later_table(first, later)


@given(
    st.lists(st.integers(1, 10**7), min_size=1, max_size=8),
    st.sampled_from([",.", ".,"]),
    st.sampled_from(["", " kg", "%"]),
)
def test_fitted_table_reads_the_same_under_its_own_schema(cents, marks, unit):
    cells = [
        f"{amount / 100:,.2f}".translate(str.maketrans(",.", marks)).removesuffix(f"{marks[1]}00")
        for amount in [50, *cents]
    ]
    text = "x;y\n" + "".join(f"{cell}{unit};a\n" for cell in cells)
    scale = 10_000 if unit == "%" else 100
    assert parse_later_table(text, text) == pytest.approx([amount / scale for amount in [50, *cents]])


def test_merge_retains_units_and_takes_the_newer_notation():
    fitted = TableSchema(formats={"mass": NumberFormat(unit="kg", decimal_mark=".")})
    newer = TableSchema(formats={"MASS": NumberFormat(unit="g", decimal_mark=",")})
    assert fitted.merge(newer).formats == {"mass": NumberFormat(unit="kg", decimal_mark=",")}
