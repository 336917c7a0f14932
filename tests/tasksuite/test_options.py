import pytest
from hypothesis import given
from hypothesis import strategies as st

import tasksuite as ts
from tasksuite.options import parse_sizes


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("5", (5,)),
        (5, (5,)),
        (" 2, 5,20 ", (2, 5, 20)),
        ("[1, 2]", (1, 2)),
        ("1:3,2,7", (1, 2, 3, 7)),
        (range(2), (0, 1)),
    ],
)
def test_sizes_are_parsed(value, expected):
    assert parse_sizes(value) == expected


@pytest.mark.parametrize("text", ["", "five", "-1", "1.5", "3:1", "1:2:3", "1,,2", "1:99999999999", "9" * 5000, []])
def test_invalid_sizes_are_refused(text):
    with pytest.raises(ts.UsageError):
        parse_sizes(text)


@given(st.lists(st.integers(0, 10_000), min_size=1, unique=True))
def test_sizes_round_trip(sizes):
    assert parse_sizes(",".join(map(str, sizes))) == tuple(sizes)


@given(st.text("0123456789:,- .²x", max_size=8))
def test_any_text_is_parsed_or_refused(text):
    try:
        assert all(0 <= size <= 10_000 for size in parse_sizes(text))
    except ts.UsageError as error:
        assert "shots" in str(error)


def test_text_is_converted_to_the_option_type():
    family = ts.family("omniglot", ways="20", rotations="False")
    assert (family.ways, family.rotations) == (20, False)
