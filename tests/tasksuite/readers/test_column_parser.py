from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import nan
from numpy.testing import assert_array_equal

from tasksuite.core.errors import UsageError
from tasksuite.readers.column_parser import (
    find_missing,
    infer_column_type,
    parse_names,
    parse_numbers,
    parse_texts,
    parse_timestamps,
)
from tasksuite.readers.name_parser import find_missing_names
from tasksuite.readers.table import convert_frame
from tasksuite.readers.table_reader import read_table


def create_table(*cells, **others):
    return convert_frame(pd.DataFrame({"x": pd.Series(cells, dtype=object), "row": range(len(cells)), **others}))


def compute_timestamp(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", " -2.5 ", "3e-2", ".5", "+4."], [1, -2.5, 0.03, 0.5, 4]),
        (["1", "", "NA", "n/a", " ? ", "#N/A", "-", None], [1, *[nan] * 7]),
        (["1,234.5", "1,234", "12,34,567"], [1234.5, 1234, 1234567]),
        (["1.234,5", "1.234", "0,125", "1,5E3"], [1234.5, 1234, 0.125, 1500]),
        (["1\u00a0234,5", "1'000", "\u22122"], [1234.5, 1000, -2]),
        (["\uff11\uff12\uff0e\uff15"], [12.5]),
        (["$1,200.50", "-$3", "($4.00)"], [1200.5, -3, -4]),
        (["4.50-", "1,200.25-", "3"], [-4.5, -1200.25, 3]),
        (["7%", "12.5 %"], [0.07, 0.125]),
        (["TRUE", "no", "Yes", False, np.True_, 0], [1, 0, 1, 0, 1, 0]),
        ([1.234, "2,5", 3], [1.234, 2.5, 3]),
    ],
)
def test_numbers(cells, expected):
    table = create_table(*cells)
    assert infer_column_type(table, "x") == "number"
    assert_array_equal(parse_numbers(table, "x"), expected)
    assert_array_equal(parse_timestamps(table, "x"), expected)


@pytest.mark.parametrize("bad", ["abc", "inf", np.inf, "1e999", "#DIV/0!", "1_000", "1.2.3", "1 2", "no", "10²", "(1)"])
def test_one_bad_cell_is_reported_and_makes_no_category(bad):
    table = create_table("34", "51", bad, "29")
    assert infer_column_type(table, "x") == "number"
    with pytest.raises(UsageError, match=r"frame, row 2: '.+' in column 'x' is not a number. Correct or empty it, or"):
        parse_numbers(table, "x")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,234", "5"], "row 0: '1,234' .* decimal mark or a thousands separator"),
        (["1.5", "2.5", "3,5"], "row 2: '3,5' .* another decimal mark"),
        (["1,5", "2.5", "3,5"], "row 1: '2.5' .* another decimal mark"),
        (["5%", "7", "9%"], "row 1: '7' .* unit"),
        (["$5", "$6", "€7"], "row 2: '€7' .* unit"),
        (["1", "#REF!", "#REF!"], "row 1: '#REF!'"),
    ],
)
def test_unclear_numbers_are_refused(cells, message):
    assert infer_column_type(create_table(*cells), "x") == "number"
    with pytest.raises(UsageError, match=message):
        parse_numbers(create_table(*cells), "x")


def test_the_whole_file_settles_the_decimal_mark(tmp_path):
    def parse_first_number(text):
        (tmp_path / "t.csv").write_text(text)
        return parse_numbers(read_table(tmp_path / "t.csv"), "x")[0]

    assert parse_first_number("x;y\n1.234;0,5\n") == parse_first_number("x;y\n1,234;0.5\n") == 1234
    assert (
        parse_first_number("x;y\n1,234;0,5\n")
        == parse_first_number("x;y\n1.234;0.5\n")
        == parse_first_number("x,y\n1.234,5\n")
        == 1.234
    )
    assert parse_first_number("x;y\n" + "1.234;1\n" * 2000 + "1;0,5\n") == 1234
    assert parse_first_number('x,tags\n1.5,"1,2"\n1,"2,3"\n') == 1.5
    for text in ("x;y\n1.234;5\n", "x;y;z\n1.234;0,5;0.5\n", 'x,tags\n1.234,"1,2"\n', "x;y\n1.234;0.5\n1;a.\n2;b.\n"):
        with pytest.raises(UsageError, match=r"line 2: '1.234'"):
            parse_first_number(text)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.sampled_from(".,"), st.booleans())
def test_floats_come_back_exactly(values, mark, padded):
    cells = [repr(value).replace(".", mark) + "\u00a0" * padded for value in [0.5, *values]]
    assert list(parse_numbers(create_table(*cells), "x")) == [0.5, *values]


@given(st.lists(st.integers(-(10**12), 10**12), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_grouped_amounts_come_back(cents, marks):
    cells = [f"{item / 100:,.2f}".translate(str.maketrans(",.", marks)) for item in cents]
    assert list(parse_numbers(create_table(*cells), "x")) == [item / 100 for item in cents]


@pytest.mark.slow
@given(
    st.lists(st.datetimes(datetime(1000, 1, 1)).map(lambda item: item.replace(microsecond=0))),
    st.sampled_from(["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%b-%Y", "%a, %B %d, %Y"]),
    st.sampled_from([" %H:%M:%S", "T%H:%M:%SZ", " %I:%M:%S %p"]),
)
def test_dates_come_back(dates, day, clock):
    dates = [datetime(2024, 1, 31), *dates]
    table = create_table(*(item.strftime(day + clock) for item in dates))
    assert infer_column_type(table, "x") == "date"
    assert list(parse_timestamps(table, "x")) == [item.replace(tzinfo=UTC).timestamp() for item in dates]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2024-03-01T12:00:00.5+02:00", compute_timestamp(2024, 3, 1, 10) + 0.5),
        ("2024-03-01 12:00 -0530", compute_timestamp(2024, 3, 1, 17, 30)),
        (pd.Timestamp("2024-03-01 12:00+01:00"), compute_timestamp(2024, 3, 1, 11)),
        ("1st Sept 2024", compute_timestamp(2024, 9, 1)),
        ("3/3/2024", compute_timestamp(2024, 3, 3)),
        ("2024-03", compute_timestamp(2024, 3, 1)),
        ("12:30 am", 1800),
        (pd.Timedelta(hours=-1), -3600),
    ],
)
def test_timestamps(cell, expected):
    assert_array_equal(parse_timestamps(create_table(cell, "NA"), "x"), [expected, nan])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/01/2024", "01/02/2024"], "row 1: '01/02/2024' .* day or the month first.* 2024-01-31"),
        (["31/01/2024", "30/01/2024", "01/29/2024"], "row 2: .* another order"),
        (["2024-01-31", "2024-02-30", "2024-03-01"], "row 1: '2024-02-30' in column 'x' is not a date"),
        (["2024-01-31", 45000.5, "2024-03-01"], "row 1: '45000.5' .* not a date"),
        (["1/31/55"], "year of two digits"),
        (["2024-01-31", "10:30"], "row 1: .* no day"),
    ],
)
def test_unclear_dates_are_refused(cells, message):
    assert infer_column_type(create_table(*cells), "x") == "date"
    with pytest.raises(UsageError, match=message):
        parse_timestamps(create_table(*cells), "x")


def test_kinds():
    assert infer_column_type(create_table("", "NA", None), "x") == "empty"
    assert infer_column_type(create_table(*"123456789", "a", "b"), "x") == "number"
    for cells in (["a"], ["1", "2", "a", "b"], ["yes", "no", "maybe", "never"], ["1.2.3", "1.2.10"]):
        assert infer_column_type(create_table(*cells), "x") == "category"
    coded = create_table(1, 2, y=pd.Categorical([3, None]))
    assert (infer_column_type(coded, "y"), list(parse_names(coded, "y"))) == ("category", ["3", ""])


def test_names():
    cells = [3, "3", 3.0, " 3.0", "007", "1.10", -0.0, True, "NA", "None", None, "e\u0301\u00a0B", 2**70]
    expected = ["3", "3", "3", "3", "007", "1.10", "0", "True", "NA", "None", "", "é B", str(2**70)]
    actual = parse_names(create_table(*cells), "x")
    assert actual.dtype == object
    assert list(actual) == expected
    assert list(np.flatnonzero(find_missing(actual))) == [8, 9, 10]


def test_texts():
    assert parse_texts(create_table(" a\r\nb\rc ", None, "e\u0301", "3.0", "NA"), "x") == [
        "a\nb\nc",
        "",
        "é",
        "3.0",
        "NA",
    ]


@pytest.mark.parametrize("read", [infer_column_type, parse_numbers, parse_timestamps, parse_names, parse_texts])
def test_an_array_in_a_cell_is_refused_only_when_its_column_is_used(read):
    table = create_table(None, np.ones(3), [1, 2])
    read(table, "row")
    with pytest.raises(UsageError, match=r"row 1: column 'x' holds a list or an array. Spread it"):
        read(table, "x")


def test_a_result_may_be_changed():
    table = create_table("1", "2")
    parse_numbers(table, "x")[:] = 0
    assert list(parse_numbers(table, "x")) == [1, 2]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["12.5 kg", "3kg", "500 g", "0", "NA"], [12.5, 3, 0.5, 0, nan]),
        (["1,5 KG", "2,5 kg", "3 Kg"], [1.5, 2.5, 3]),
        (["20 °C", "25°C", "212 °F"], [20, 25, 100]),
        (["1 h", "2 h", "30 min"], [1, 2, 0.5]),
        (["36 km/h", "72 km/h", "10 m/s"], [36, 72, 36]),
        (["2 GB", "1 GB", "500 MB"], [2, 1, 0.5]),
        (["50 m2", "60 m²"], [50, 60]),
        (["1 room", "3 rooms"], [1, 3]),
        (["CHF 1'200.50", "CHF 3"], [1200.5, 3]),
        (["R$ 5", "R$ 7"], [5, 7]),
    ],
)
def test_numbers_with_units_are_converted_to_the_most_frequent_unit(cells, expected):
    table = create_table(*cells)
    assert infer_column_type(table, "x") == "number"
    assert parse_numbers(table, "x") == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    "cells",
    [
        ["5 kg", "6 kg", "3 m"],
        ["5 kg", "6 kg", "3"],
        ["5 USD", "6 USD", "3 EUR"],
        ["5 ml", "6 ml", "3 ML"],
        ["5 L", "6 L", "3 gal"],
        ["1.5k", "2.5k", "3.5M"],
    ],
)
def test_units_with_no_single_conversion_are_refused(cells):
    assert infer_column_type(create_table(*cells), "x") == "number"
    with pytest.raises(UsageError, match=r"row 2: .* cannot be converted"):
        parse_numbers(create_table(*cells), "x")


@pytest.mark.parametrize(
    "cells",
    [
        ["1a", "2b", "3c", "4e"],
        ["1st", "2nd", "3rd"],
        ["10am", "11am", "3pm"],
        ["5 Oak", "7 Elm", "9 Ash"],
        ["now", "today"],
        ["may", "june"],
    ],
)
def test_codes_and_words_are_categories(cells):
    assert infer_column_type(create_table(*cells), "x") == "category"


def test_frequent_placeholder_does_not_turn_measurements_into_categories():
    table = create_table(*(f"{index}.5" for index in range(30)), *["unknown"] * 30)
    assert infer_column_type(table, "x") == "number"
    with pytest.raises(UsageError, match="row 30: 'unknown'"):
        parse_numbers(table, "x")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["EU", "NA", "APAC", ""], {""}),
        (["+", "-", "?", "N/A"], {"N/A"}),
        (["Na", "Cl", "NaN"], {"NaN"}),
        (["none", "mild", "NA"], {"NA"}),
        (["YES", "NO", "NA"], {"NA"}),
        (["cat", "dog", "-", "?"], {"-", "?"}),
    ],
)
def test_marker_is_a_name_among_names_of_its_form(names, expected):
    assert find_missing_names(names) == expected


@pytest.mark.slow
@given(st.lists(st.text("0123456789.,:-/+% eTZkgm$()°²", max_size=12), min_size=1, max_size=4))
def test_any_cells_give_values_or_a_usage_error(cells):
    table = create_table(*cells)
    infer_column_type(table, "x")
    with suppress(UsageError):
        assert len(parse_timestamps(table, "x")) == len(cells)


@pytest.mark.parametrize("template", ["<{}", ">= {}", "~{}", "{}*", "{}-", "{} ± 0.5"])
def test_many_qualified_numbers_are_refused_and_make_no_category(template):
    table = create_table(*map(str, range(10)), *map(template.format, range(10)))
    assert infer_column_type(table, "x") == "number"
    with pytest.raises(UsageError, match=r"row 10: .* is not a number"):
        parse_numbers(table, "x")


def test_few_levels_with_a_qualifier_are_categories():
    assert infer_column_type(create_table(*["0", "1", "2", "3+", ">5"] * 10), "x") == "category"
