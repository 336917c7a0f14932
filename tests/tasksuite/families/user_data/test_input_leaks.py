"""Refusal of input columns that reveal the label or the target."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tasksuite as ts
from tasksuite.families.user_data.target_copies import find_offset_copy_slope, is_affine_copy

ROW_COUNT = 600
ROWS = np.arange(ROW_COUNT)
CLASSES = ROWS // 30


def draw(seed=0):
    return np.random.default_rng(seed)


def create_classes(column, labels=CLASSES):
    return pd.DataFrame({"length": draw(1).normal(size=len(labels)), "extra": column, "species": labels})


IDENTIFIERS = {
    "counter": ROWS,
    "descending with offset": 90_000 - 7 * ROWS,
    "small gaps": draw().integers(1, 9, ROW_COUNT).cumsum(),
    "large gaps": draw().integers(1, 10**5, ROW_COUNT).cumsum(),
    "ranges per class": draw().permutation(20)[CLASSES] * 1000 + ROWS % 30,
    "random within ranges": CLASSES * 10**6 + draw().integers(10**5, size=ROW_COUNT),
    "two batches": CLASSES * 15 + ROWS % 15 + 1000 * (ROWS % 30 >= 15),
    "missing cells": np.where(ROWS % 17 == 0, np.nan, ROWS),
    "mostly missing": np.where(ROWS % 3 == 0, ROWS, np.nan),
    "zero for missing": np.where(ROWS % 5 == 0, 0, ROWS),
    "standardized": (ROWS - ROWS.mean()) / ROWS.std(),
    "epoch seconds": 1.7e9 + draw().exponential(60, ROW_COUNT).cumsum(),
    "timestamps": pd.Timestamp("2024-01-01") + pd.to_timedelta(draw().integers(1, 999, ROW_COUNT).cumsum(), "s"),
    "days": pd.Timestamp("2024-01-01") + pd.to_timedelta(ROWS // 45, "D"),
    "subject numbers": ROWS // 5,
    "wraps at 100": ROWS % 100,
    "wraps at 256 with an offset": (ROWS + 77) % 256,
    "wraps with missing cells": np.where(ROWS % 17 == 0, np.nan, ROWS % 256),
}


@pytest.mark.slow
@pytest.mark.parametrize("is_shuffled", [False, True], ids=["sorted", "shuffled"])
@pytest.mark.parametrize("name", IDENTIFIERS)
def test_identifier_is_refused(name, is_shuffled):
    table = create_classes(IDENTIFIERS[name])
    table = table.sample(frac=1, random_state=0) if is_shuffled else table
    with pytest.raises(ts.UsageError, match=r"'extra' .* orders the rows by class.*family\.ignore"):
        ts.family(table, label="species").pool("all")


def test_saved_index_of_two_classes_is_refused(tmp_path):
    create_classes(0.0, ROWS // 300).to_csv(tmp_path / "table.csv", index_label="row")
    with pytest.raises(ts.UsageError, match="'row' "):
        ts.family(tmp_path / "table.csv", label="species").pool("all")


def test_numbered_strings_are_refused():
    with pytest.raises(ts.UsageError, match="'extra' "):
        ts.family(create_classes([f"S{row}" for row in range(90)], ROWS[:90] // 6), label="species").pool("all")


def test_counter_within_each_task_is_refused():
    table = create_classes(ROWS % 30, ROWS % 30 // 10).assign(user=CLASSES)
    with pytest.raises(ts.UsageError, match="'extra' "):
        ts.family(table, label="species", task="user").pool("all")


def test_ignored_identifier_is_accepted():
    assert ts.family(create_classes(ROWS), label="species", ignore="extra").spec.inputs.shape == (1,)


@pytest.mark.parametrize("width", [3, 200])
@pytest.mark.parametrize("wrap", [tuple, lambda pair: torch.utils.data.TensorDataset(*map(torch.tensor, pair))])
def test_identifier_in_an_array_is_refused(width, wrap):
    x = draw().normal(size=(ROW_COUNT, width))
    x[:, 2] = ROWS
    with pytest.raises(ts.UsageError, match=r"column 2 .* Remove it from the inputs"):
        ts.family(wrap((x, CLASSES))).pool("all")


MEASUREMENTS = {
    "random identifier": draw().permutation(ROW_COUNT),
    "counter within each class": ROWS % 30,
    "shuffled cyclic counter": draw().permutation(ROWS % 256),
    "separated classes": 10 * CLASSES + draw().normal(size=ROW_COUNT),
    "correlated": CLASSES + draw().normal(size=ROW_COUNT),
    "correlated integers": (1000 * (CLASSES + draw().normal(size=ROW_COUNT))).round(),
    "correlated ranks": (CLASSES + draw().normal(size=ROW_COUNT)).argsort().argsort(),
    "superclass": CLASSES // 4,
    "separated integers": (220 * 2 ** (CLASSES / 12) + draw().normal(0, 2, ROW_COUNT)).round(),
    "seasonal dates": pd.Timestamp("2024-01-01") + pd.to_timedelta(draw().normal(15 * CLASSES, 4).round(), "D"),
}


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_measurement_is_accepted(name):
    assert ts.family(create_classes(MEASUREMENTS[name]), label="species").spec.inputs.shape == (2,)


@pytest.mark.parametrize("class_sizes", [[30, 100], [30, 60] * 6, range(5, 100, 5)])
def test_counter_within_classes_of_unequal_size_is_accepted(class_sizes):
    counter = np.concatenate([np.arange(size) for size in class_sizes])
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    assert ts.family(create_classes(counter, labels), label="species").spec


def test_table_sorted_by_a_correlated_measurement_is_accepted():
    assert ts.family(create_classes(MEASUREMENTS["correlated"]).sort_values("extra"), label="species").spec


def test_rounded_measurement_of_many_small_classes_is_accepted():
    labels = ROWS // 4
    assert ts.family(create_classes(draw().normal(40 * labels, 4).round(), labels), label="species").spec


def test_table_sorted_by_a_separating_measurement_is_accepted():
    assert ts.family(create_classes(MEASUREMENTS["separated classes"]).sort_values("extra"), label="species").spec


RECODINGS = {
    "numbers": draw().permutation(20)[CLASSES] / 7,
    "missing cells": np.where(ROWS % 9 == 0, np.nan, CLASSES),
    "one error": np.where(ROWS == 0, 5, CLASSES),
    "two names per class": [f"kind {index}" for index in draw().permutation(40)[ROWS // 15]],
}


@pytest.mark.parametrize("name", RECODINGS)
def test_recoded_label_is_refused(name):
    with pytest.raises(ts.UsageError, match=r"'extra' .* recoding of the label"):
        ts.family(create_classes(RECODINGS[name]), label="species").pool("all")


def test_one_hot_label_is_refused():
    table = create_classes(0.0)
    with pytest.raises(ts.UsageError, match="one-hot encoding"):
        ts.family(table.join(pd.get_dummies(table.species, prefix="is", dtype=int)), label="species").pool("all")


def create_visits(create_column):
    pressures = (draw(1).normal(140, 15, 20)[CLASSES] + draw(2).normal(0, 10, ROW_COUNT)).round(1)
    doses = draw(3).uniform(size=ROW_COUNT)
    return pd.DataFrame({"patient": CLASSES, "dose": doses, "extra": create_column(pressures), "pressure": pressures})


COPIES = {
    "negated": lambda y: 32 - 1.8 * y,
    "whole units": lambda y: (0.133322 * y).round(),
    "significant digits": lambda y: np.array([float(f"{value:.3g}") for value in 0.7 * y]),
    "more precise": lambda y: y + draw().uniform(-0.05, 0.05, ROW_COUNT),
    "float32": lambda y: (y / 3 + 1000).astype(np.float32),
    "mostly missing": lambda y: np.where(ROWS % 10 == 0, y, np.nan),
    "sentinel": lambda y: np.where(ROWS % 20 == 0, -999, y),
    "imputed": lambda y: np.where(ROWS % 3 == 0, y.mean(), y),
    "clipped": lambda y: y.clip(125, 155),
    "rounded twice": lambda y: ((2.2046 * y).round() / 2.2046).round(2),
}


@pytest.mark.parametrize("name", COPIES)
def test_affine_copy_is_refused(name):
    with pytest.raises(ts.UsageError, match=r"'extra' .* it is the target"):
        ts.family(create_visits(COPIES[name]), task="patient", target="pressure").pool("all")


TASK_OFFSETS = draw(4).normal(0, 50, 20)[CLASSES]
OFFSET_COPIES = {
    "centred": lambda y: y - pd.Series(y).groupby(CLASSES).transform("mean"),
    "change from baseline": lambda y: (y - y[::30][CLASSES]).round(1),
    "negated": lambda y: (TASK_OFFSETS - y).round(2),
    "whole units": lambda y: (y + TASK_OFFSETS).round(),
    "missing cells": lambda y: np.where(ROWS % 4 == 0, np.nan, y + TASK_OFFSETS),
}


@pytest.mark.parametrize("name", OFFSET_COPIES)
def test_copy_with_an_offset_per_task_is_refused(name):
    with pytest.raises(ts.UsageError, match=r"'extra' .* plus an offset for each task"):
        ts.family(create_visits(OFFSET_COPIES[name]), task="patient", target="pressure").pool("all")


OFFSET_MEASUREMENTS = {
    "noisy": lambda y: (y + TASK_OFFSETS + draw().normal(0, 0.5, ROW_COUNT)).round(1),
    "slope per task": lambda y: TASK_OFFSETS * y,
    "constant per task": lambda y: TASK_OFFSETS,
}


@pytest.mark.parametrize("name", OFFSET_MEASUREMENTS)
def test_measurement_with_an_offset_per_task_is_accepted(name):
    assert ts.family(create_visits(OFFSET_MEASUREMENTS[name]), task="patient", target="pressure").spec


@pytest.mark.parametrize("level_count", [2, 10, 30])
def test_discrete_input_with_one_strong_effect_in_all_tasks_is_accepted(level_count):
    doses = (ROWS % level_count).astype(float)
    assert find_offset_copy_slope(doses, 30 * doses + TASK_OFFSETS + draw().normal(0, 2, ROW_COUNT), CLASSES) is None


def test_noise_free_lines_with_another_slope_give_a_warning():
    x = draw().normal(size=(ROW_COUNT, 2))
    family = ts.family((x, 5 * x[:, 0] + TASK_OFFSETS), task=CLASSES)
    assert "plus an offset for each task" in " ".join(family.notes("all"))


def test_offset_copy_that_is_the_only_input_gives_a_warning():
    x = draw().normal(size=ROW_COUNT)
    family = ts.family((x[:, None], 2 * x + TASK_OFFSETS), task=CLASSES)
    assert "plus an offset for each task" in " ".join(family.notes("all"))


@pytest.mark.parametrize("transform", [np.square, np.reciprocal, lambda y: np.log(y).round(2)])
def test_monotonic_copy_is_refused(transform):
    with pytest.raises(ts.UsageError, match=r"'extra' .* leaks the target"):
        ts.family(create_visits(transform), task="patient", target="pressure").pool("all")


@given(st.integers(0, 999), st.integers(20, 400), st.floats(0.5, 1e3), st.floats(-1e3, 1e3), st.integers(1, 6))
def test_affine_copy_is_detected_at_any_scale_and_precision(seed, row_count, slope, offset, decimals):
    exact = draw(seed).normal(0, 10, row_count)
    assert is_affine_copy((slope * exact + offset).round(decimals), exact.round(2))


def test_noisy_measurement_of_the_target_is_accepted():
    visits = create_visits(lambda y: (y + draw().normal(0, 0.5, ROW_COUNT)).round(1))
    assert visits.extra.corr(visits.pressure) > 0.999
    assert ts.family(visits, task="patient", target="pressure").spec


@pytest.mark.parametrize("level_count", [2, 10, ROW_COUNT])
def test_discrete_input_with_a_strong_effect_is_accepted(level_count):
    doses = (ROWS % level_count).astype(float)
    assert not is_affine_copy(doses, 30 * doses + draw().normal(0, 2, ROW_COUNT))


def test_noise_as_large_as_rounding_is_not_rounding():
    doses = draw().integers(100, size=2000).astype(float)
    assert not is_affine_copy(doses, doses + draw(1).normal(0, 0.3, 2000))


def test_input_and_target_from_one_price_list_are_accepted():
    prices = draw().uniform(1, 500, (20, 6)).round(2)
    basket = prices[CLASSES, draw(1).integers(6, size=(2, ROW_COUNT))]
    table = pd.DataFrame({"shop": CLASSES, "hour": draw(2).uniform(size=ROW_COUNT), "x": basket[0], "y": basket[1]})
    assert ts.family(table, task="shop", target="y").spec


def test_index_of_a_table_sorted_by_target_is_refused():
    with pytest.raises(ts.UsageError, match="in the order of the target"):
        ts.family(create_visits(lambda y: y.argsort().argsort()), task="patient", target="pressure").pool("all")


def test_lagged_target_needs_a_time_column():
    visits = create_visits(lambda y: np.roll(y, 1)).assign(day=ROWS % 30)
    assert ts.family(visits, task="patient", target="pressure", time="day").spec
    with pytest.raises(ts.UsageError, match=r"'extra' .* targets of other rows.*family\.time"):
        ts.family(visits, task="patient", target="pressure").pool("all")


def test_identifier_in_the_support_of_predict_is_refused():
    support = create_classes(ROWS[:15], ROWS[:15] // 3)
    with pytest.raises(ts.UsageError, match=r"'extra' .* orders the rows by class"):
        ts.adapt("nearest", support, options={"family.label": "species"})


def test_target_copy_in_the_support_of_predict_is_refused():
    support = create_visits(lambda y: (y / 7.5).round(3)).drop(columns="patient").head(12)
    with pytest.raises(ts.UsageError, match=r"'extra' .* it is the target"):
        ts.adapt("nearest", support, options={"family.target": "pressure"})


def test_support_with_one_linear_input_is_accepted():
    support = pd.DataFrame({"x": ROWS[:30], "y": 2.0 * ROWS[:30] + 1})
    assert ts.adapt("nearest", support, options={"family.target": "y"})


def test_counter_that_is_the_only_column_is_accepted():
    assert ts.family(create_classes(ROWS).drop(columns="length"), label="species").spec


def test_counter_that_is_the_only_entry_of_an_array_gives_a_warning():
    assert "may leak the target" in " ".join(ts.family((ROWS[:, None] / 2, CLASSES)).notes("all"))


def test_target_copy_that_is_the_only_entry_of_an_array_is_refused():
    targets = draw().normal(size=ROW_COUNT)
    with pytest.raises(ts.UsageError, match=r"column 0 .* it is the target"):
        ts.family((2 * targets[:, None], targets), task=CLASSES).pool("all")


def test_attribute_that_determines_the_classes_of_a_support_gives_a_warning():
    labels = ROWS[:25] // 5
    predictor = ts.adapt("nearest", create_classes(2 * labels, labels), options={"family.label": "species"})
    assert "recoding of the label" in " ".join(predictor.notes)


def test_trusted_column_stays_an_input():
    assert ts.family(create_classes(ROWS), label="species", trusted="extra").spec.inputs.shape == (2,)


def test_trusted_array_column_does_not_exempt_others():
    x = np.stack([ROWS, -ROWS], 1).astype(float)
    assert ts.family((x, CLASSES), trusted=[0, 1]).spec
    with pytest.raises(ts.UsageError, match=r"column 1 .*family\.trusted"):
        ts.family((x, CLASSES), trusted=0).pool("all")


def test_trusted_column_of_a_run_is_trusted_in_its_support():
    table = create_classes(ROWS)
    run = ts.train(ts.family(table, label="species", trusted="extra", ways=2), "protonet", steps=1)
    assert ts.adapt(run, table.head(60)).classes == ["0", "1"]


@pytest.mark.parametrize("name", ["species", "width"])
def test_trusted_name_must_be_an_input_column(name):
    with pytest.raises(ts.UsageError, match=name):
        ts.family(create_classes(0.0), label="species", trusted=name).pool("all")
