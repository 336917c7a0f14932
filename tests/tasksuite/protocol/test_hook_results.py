"""The values that a user's optional methods return are converted or refused."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import tasksuite as ts
from tasksuite.families.curves import Line
from tasksuite.protocol import get_ceiling, get_sampling_units, get_strata
from tasksuite.samplers import Even


def create_family(method_name, result):
    return type("UserLine", (Line,), {method_name: lambda self, *arguments: result})()


@pytest.mark.parametrize("convert", [torch.tensor, np.array, list])
def test_integer_strata_are_scored_as_boolean_masks(convert):
    integer_results = ts.evaluate("mean", create_family("strata", {"a": convert([0, 0, 1, 1, 1])}), episodes=5)
    (row,) = integer_results.only("mse@a")
    assert row.episodes == 3
    assert row.mean == pytest.approx(integer_results.only("mse").scores[0][2:].mean())


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (torch.tensor([0, 1, 1]), r"dict of boolean masks; it returned int64 of shape \[3\]"),
        (None, "type NoneType"),
        ({0: [True] * 3}, "keys are strings"),
        ({"a": [0, 1, 2]}, "values other than 0 and 1"),
        ({"a": torch.ones(3)}, r"'a' is float32 of shape \[3\]"),
        ({"a": torch.ones(3, 1, dtype=torch.bool)}, r"bool of shape \[3, 1\]"),
        ({"a": ["x", "y", "z"]}, "type list"),
    ],
)
def test_invalid_strata_are_refused(result, message):
    with pytest.raises(ts.UsageError, match=f"^strata must .*{message}"):
        get_strata(create_family("strata", result), "test", range(3))


@pytest.mark.parametrize("result", [[2, 2], np.full(2, 2.0), 2.0])
def test_ceiling_is_converted_to_one_float_per_task(result):
    scores = get_ceiling(create_family("ceiling", result), "test", range(2))
    assert scores.is_floating_point()
    assert scores.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("result", "message"),
    [(torch.ones(2, 1), r"shape \[2, 1\]"), ([1.0], r"shape \[1\]"), ("1", "type str"), ([1, np.nan], "NaN")],
)
def test_invalid_ceiling_is_refused(result, message):
    with pytest.raises(ts.UsageError, match=f"^ceiling .*{message}"):
        get_ceiling(create_family("ceiling", result), "test", range(2))


def test_evaluation_refuses_a_ceiling_beyond_the_perfect_score():
    with pytest.raises(ts.UsageError, match=r"-0\.01, which is better than the mse of a perfect prediction"):
        ts.evaluate("mean", create_family("ceiling", -0.01), episodes=4, all_metrics=True)


def test_ragged_sampling_units_are_refused():
    with pytest.raises(ts.UsageError, match="pad shorter rows"):
        get_sampling_units(create_family("get_sampling_units", [[0], [1, 2]]), "test", range(2))


def test_string_from_notes_is_one_warning():
    assert create_family("notes", "Two rows are empty.").get_split_info("test").warnings == ("Two rows are empty.",)


@pytest.mark.parametrize(("method_name", "result"), [("notes", [1]), ("most_episodes", 0), ("most_episodes", 2.5)])
def test_invalid_split_metadata_is_refused(method_name, result):
    with pytest.raises(ts.UsageError, match=f"^{method_name} must return"):
        ts.evaluate("mean", create_family(method_name, result), episodes=4)


def test_integer_item_mask_is_refused():
    @dataclass(frozen=True)
    class IntegerMask(Line):
        def episodes(self, split, indices):
            episode = super().episodes(split, indices)
            return episode._replace(support=episode.support._replace(mask=episode.support.mask.long()))

    with pytest.raises(ts.UsageError, match=r"support's mask is torch\.int64"):
        ts.evaluate("mean", IntegerMask(), episodes=4)


def test_integer_eligibility_mask_is_refused(monkeypatch):
    monkeypatch.setattr(Even, "get_eligible_mask", lambda self, pool: torch.ones_like(pool.sizes))
    with pytest.raises(ts.UsageError, match=r"Even\.get_eligible_mask must return torch\.bool"):
        ts.family("glyphs").validate_split("test")
