import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import nan
from numpy.testing import assert_array_equal

from tasksuite.core.errors import UsageError
from tasksuite.readers.column_parser import parse_names, parse_numbers
from tasksuite.readers.json_reader import read_json

RECORDS = [{"mass": 1.25, "kind": "a\u2028b"}, {"kind": "007", "mass": None}, {"mass": 3, "id": 2**60 + 1}]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
        "\r\n\r\n".join(json.dumps(record, indent=2) for record in RECORDS),
        json.dumps(RECORDS),
    ],
)
def test_keys_are_columns_and_absent_keys_are_missing(text):
    table = read_json("t.jsonl", text)
    assert_array_equal(parse_numbers(table, "mass"), [1.25, nan, 3])
    assert list(parse_names(table, "kind")) == ["a\u2028b", "007", ""]
    assert list(parse_names(table, "id")) == ["", "", str(2**60 + 1)]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_json_numbers_are_exact_and_never_ambiguous(values):
    table = read_json("t.jsonl", "\n".join(json.dumps({"x": value}) for value in values))
    assert list(parse_numbers(table, "x")) == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"x": 1}\n{"x": 2,,}', "line 2: invalid JSON"),
        ('{"x": 1}\n\n7', "line 3: the value is not a JSON object"),
        ('{"x": 1, "x": 2}', "line 1: the JSON key 'x' occurs twice"),
        ('{"x": [1, 2], "y": [3, 4]}', "one JSON object of arrays"),
        ('{"x": 1}\n{"x": {"y": 1}}', "line 2: column 'x' holds a list"),
        ('{"x": 1}\n{"x": 2}\n{"x": "two"}', "line 3: 'two' in column 'x' is not a number"),
        ("", "no rows"),
    ],
)
def test_invalid_json_table_is_refused_by_line(text, message):
    with pytest.raises(UsageError, match=message):
        parse_numbers(read_json("t.jsonl", text), "x")
