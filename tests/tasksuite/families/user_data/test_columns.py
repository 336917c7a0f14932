import numpy as np
import pandas as pd
import pytest
import torch

import tasksuite as ts
from tasksuite.families.user_data import columns
from tasksuite.sampling.pools import LazyItems

IDENTITY = {"family.label": "kind", "learner.backbone": "identity"}


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    categories = {f"c{index}": [f"v{value}" for value in rng.integers(40, size=200)] for index in range(5)}
    levels = np.where(np.arange(200) % 9, rng.normal(size=200), np.nan)
    return pd.DataFrame(categories).assign(level=levels, kind=np.arange(200) % 10)


def test_large_one_hot_encoding_is_lazy_and_equal(frame, monkeypatch):
    expected = ts.family(frame, label="kind").pool("all").items
    monkeypatch.setattr(columns, "MAX_ONE_HOT_BYTES", 0)
    items = ts.family(frame, label="kind").pool("all").items
    assert isinstance(items, LazyItems)
    assert torch.equal(items.index_select(0, torch.arange(len(items))), expected)


def test_large_query_table_is_embedded_in_batches(frame, monkeypatch):
    predictor = ts.adapt("protonet", frame[:50], options=IDENTITY)
    expected = [answer.probabilities for answer in predictor.predict(frame[50:])]
    monkeypatch.setattr(columns, "MAX_ONE_HOT_BYTES", 0)
    assert [answer.probabilities for answer in predictor.predict(frame[50:])] == expected


def test_results_name_categories_and_unused_columns(frame):
    frame = pd.concat([frame, frame.assign(level=frame.level + 1)])[["c0", "level", "kind"]]
    frame = frame.assign(code=[f"id-{index}" for index in range(400)], blank=None)
    notes = ts.family(frame, label="kind").notes("all")
    assert "Inputs: c0 (categories), level." in notes
    assert "Columns that are not used: code, blank." in notes


@pytest.mark.parametrize("categories", [["none", "mild", None], ["+", "-", "?"], ["EU", "NA", None]])
def test_category_spelled_like_a_marker_is_distinct_from_missing(categories):
    support = pd.DataFrame({"state": categories, "kind": ["a", "b", "c"]})
    predictor = ts.adapt("protonet", support, options=IDENTITY)
    assert [predictor.predict(support[row : row + 1])[0].prediction for row in range(3)] == ["a", "b", "c"]


def test_letter_case_is_merged_with_a_warning_unless_the_column_is_categorical():
    support = pd.DataFrame({"gene": ["AA", "Aa", "bb"], "kind": ["a", "b", "c"]})
    assert "'AA' and 'Aa', are one category" in ts.adapt("protonet", support, options=IDENTITY).notes[0]
    answers = ts.predict("protonet", support, support, options=IDENTITY | {"family.categorical": "gene"})
    assert [answer.prediction for answer in answers] == ["a", "b", "c"]


@pytest.mark.parametrize("spelling", ["Rich loam.", "rich  loam", "\uff52ich\u00a0loam"])
def test_category_matches_in_another_spelling(spelling):
    support = pd.DataFrame({"soil": ["clay", "rich loam", "sand"], "kind": ["a", "b", "c"]})
    assert ts.predict("protonet", support, pd.DataFrame({"soil": [spelling]}), options=IDENTITY)[0].prediction == "b"


def test_missing_query_values_are_reported():
    support = pd.DataFrame({"level": [1.0, 2.0], "kind": ["a", "b"]})
    notes = ts.predict("protonet", support, pd.DataFrame({"level": ["1", "-"]}), options=IDENTITY).notes
    assert notes == (
        "1 missing values of 'level', such as in the data frame, row 1, are replaced by the fitted mean.",
        "1 rows, such as the data frame, row 1, have no known value in any input.",
    )


def test_category_matches_after_a_spreadsheet_converts_it_to_a_number():
    support = pd.DataFrame({"code": ["007", "0.50", "none given", "x1", "x2"], "kind": list("abcde")})
    answers = ts.predict("protonet", support, pd.DataFrame({"code": [0.5, 7]}), options=IDENTITY)
    assert [answer.prediction for answer in answers] == ["b", "a"]
    assert answers.notes == ()
