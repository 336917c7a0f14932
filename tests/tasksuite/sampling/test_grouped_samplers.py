from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tasksuite as ts

# Each row is a class or task, a group and a time.
ROWS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5), st.integers(0, 6)), min_size=8, max_size=60)


def create_family(columns, **options):
    """Create a family in which each row's input is its row index."""
    row_count = len(next(iter(columns.values())))
    return ts.family(np.arange(row_count)[:, None], **columns, **options)


def sample_row_indices(family, split, episode_count):
    """Return the support rows and the query rows of each episode."""
    support, query, _ = family.episodes(split, range(episode_count))
    return list(zip(support.x[..., 0].long().tolist(), query.x[..., 0].long().tolist(), strict=True))


@pytest.mark.slow
@given(ROWS, st.integers(0, 3), st.integers(1, 3))
def test_groups_are_disjoint_and_every_eligible_task_is_sampled(rows, shots, queries):
    tasks, groups, _ = np.array([*rows, (0, 0, 0), (0, 1, 0)]).T
    family = create_family({"task": tasks, "group": groups, "target": tasks * 1.0}, shots=shots, queries=queries)

    def is_eligible(task):
        sizes = np.bincount(groups[tasks == task])
        query_masks = product((0, 1), repeat=len(sizes))
        return any(queries <= sizes @ query_mask <= sizes.sum() - shots for query_mask in query_masks)

    eligible_tasks = set(filter(is_eligible, tasks.tolist()))
    if not eligible_tasks:
        with pytest.raises(ts.UsageError, match="from different groups"):
            family.validate_split("all")
        return
    assert set(map(int, family.validate_split("all"))) == set(tasks.tolist()) - eligible_tasks
    episodes = sample_row_indices(family, "all", 40)
    assert {tasks[query_rows[0]] for _, query_rows in episodes} == eligible_tasks
    for support_rows, query_rows in episodes:
        assert len({*support_rows, *query_rows}) == shots + queries
        assert len(set(tasks[support_rows + query_rows])) == 1
        assert not set(groups[support_rows]) & set(groups[query_rows])


@pytest.mark.slow
def test_groups_that_span_classes_are_disjoint_across_the_episode():
    rng = np.random.default_rng(0)
    labels = rng.integers(20, size=600)
    groups = rng.integers(6, size=600)
    family = create_family({"label": labels, "group": groups}, shots=3)
    for support_rows, query_rows in sample_row_indices(family, "test", 200):
        assert not set(groups[support_rows]) & set(groups[query_rows])
        assert np.bincount(labels[support_rows]).max() == 3
        assert set(labels[support_rows]) == set(labels[query_rows])
        assert len(set(support_rows + query_rows)) == 40
    assert ts.check_family(family)


def test_group_of_complete_classes_stays_in_one_split():
    labels = np.arange(600) // 10
    splits = create_family({"label": labels, "group": labels // 3}).metadata.splits
    group_counts = [len({int(name) // 3 for name in names}) for names in splits.values()]
    assert sum(group_counts) == 20
    assert min(group_counts) >= 5


@pytest.mark.slow
@given(ROWS, st.integers(1, 3), st.integers(1, 2), st.integers(1, 2), st.booleans())
def test_support_precedes_queries_and_every_eligible_class_is_sampled(rows, ways, shots, queries, is_grouped):
    labels, groups, times = np.array([*rows, (0, 0, 0), (0, 1, 0)]).T
    if is_grouped:
        groups = times * 6 + groups
        times = times + groups % 2 * (np.arange(len(times)) % 2)  # Some groups span two timestamps.
        columns = {"label": labels, "time": times, "group": groups}
    else:
        groups = np.arange(len(times))
        columns = {"label": labels, "time": times}
    family = create_family(columns, ways=ways, shots=shots, queries=queries)
    start_times = pd.Series(times).groupby(groups).transform("min").to_numpy()
    end_times = pd.Series(times).groupby(groups).transform("max").to_numpy()

    def can_split(label, cutoff):
        class_mask = labels == label
        return (end_times[class_mask] <= cutoff).sum() >= shots and (start_times[class_mask] > cutoff).sum() >= queries

    eligible_labels = set()
    for cutoff in range(8):
        divisible_labels = {label for label in labels.tolist() if can_split(label, cutoff)}
        if len(divisible_labels) >= ways:
            eligible_labels |= divisible_labels
    if not eligible_labels:
        with pytest.raises(ts.UsageError):
            family.validate_split("all")
        return
    episodes = sample_row_indices(family, "all", 40)
    assert {label for _, query_rows in episodes for label in labels[query_rows].tolist()} == eligible_labels
    for support_rows, query_rows in episodes:
        assert times[support_rows].max() < times[query_rows].min()
        assert not set(groups[support_rows]) & set(groups[query_rows])
        assert len(set(support_rows + query_rows)) == ways * (shots + queries)
        assert len(set(labels[support_rows + query_rows])) == ways


@pytest.fixture
def dated_patients(patients):
    """A table whose score is the number of days since its first date."""
    days = pd.Timestamp("2023-12-20") + pd.to_timedelta(np.arange(720) % 24, "D")
    return patients.assign(day=days.strftime("%d.%m.%Y"), score=np.arange(720) % 24)


@pytest.mark.slow
def test_date_column_orders_rows_and_is_not_an_input(dated_patients):
    family = ts.family(dated_patients, task="patient", target="score", time="day")
    support, _, key = family.episodes("train", range(50))
    assert (support.y.amax(1) < key.y.amin(1)).all()
    assert family.spec.inputs.shape == (3,)
    assert ts.check_family(family)


def test_missing_date_is_rejected(dated_patients):
    dated_patients.loc[7, "day"] = None
    with pytest.raises(ts.UsageError, match="row 7 has no time"):
        ts.family(dated_patients, task="patient", target="score", time="day").validate_split("test")


def test_missing_group_excludes_no_task(patients):
    table = patients.assign(site=[None, *(np.arange(1, 720) // 48).astype(str)])
    assert ts.family(table, task="patient", target="score", group="site").validate_split("test") == {}


def test_groups_numbered_within_each_task_exclude_no_task(patients):
    table = patients.assign(visit=np.arange(720) % 24 // 2, day=np.arange(720))
    assert ts.family(table, task="patient", target="score", group="visit", time="day").validate_split("test") == {}
