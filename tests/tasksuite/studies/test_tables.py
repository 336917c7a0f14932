import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasksuite.scoring.statistics import Estimate
from tasksuite.studies.tables import (
    LEARNER_COLUMN,
    Column,
    Table,
    format_entry,
    format_rows,
    to_csv,
    to_publication_csv,
)


@given(mean=st.floats(-1e3, 1e3), half_width=st.floats(1e-4, 100))
def test_estimate_is_rounded_to_a_tenth_of_its_interval(mean, half_width):
    text = format_entry(Estimate(mean, half_width, None, None, 1, 2))
    assert [float(number) for number in text.split(" ± ")] == pytest.approx([mean, half_width], abs=half_width / 10)


def create_accuracy_table(mean, half_width):
    columns = [LEARNER_COLUMN, Column("1-shot", is_percent=True, csv_key=(1,))]
    return Table.create("", "", columns, [["maml", Estimate(mean, half_width, None, None, 1, 2)]])


@pytest.mark.parametrize(
    ("mean", "half_width", "expected"),
    [
        (0.6321, 0.0114, "63.2 ± 1.1"),
        (0.9953, 0.0004, "99.53 ± 0.04"),
        (0.2, None, "20.0"),
        (float("nan"), None, "diverged"),
    ],
)
def test_percent_column_is_scaled_for_display(mean, half_width, expected):
    assert format_rows(create_accuracy_table(mean, half_width)) == [["maml", expected]]


def test_csv_for_programs_has_fractions_and_a_column_per_learner():
    table = create_accuracy_table(0.5, 0.25)._replace(csv_key_header=["Shots"])
    assert to_csv(table) == "Shots,maml,maml ci95\n1,0.5,0.25\n"


def test_publication_csv_has_percent_and_a_row_per_learner():
    table = create_accuracy_table(0.5, 0.25)._replace(csv_key_header=["Shots"])
    assert to_publication_csv(table) == "Learner,1-shot (%),1-shot (%) ci95\nmaml,50.0,25.0\n"
