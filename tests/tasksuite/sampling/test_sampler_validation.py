import pytest
import torch

import tasksuite as ts
from tasksuite.samplers import Even, sample_eligible_classes, sample_padded_round


def create_sampler_class(change_items):
    class Changed(Even):
        def sample_items(self, pool, task_stream, data_stream):
            return change_items(super().sample_items(pool, task_stream, data_stream))

    return Changed


def create_count_sampler_class(shots, queries, **widths):
    class Counts(Even):
        def sample_episodes(self, pool, task_stream, data_stream):
            class_indices = sample_eligible_classes(self, pool, task_stream)
            return sample_padded_round(pool, class_indices, data_stream, shots, queries, **widths)

    return Counts


@pytest.mark.parametrize(
    ("sampler_class", "message"),
    [
        (create_sampler_class(lambda items: items[..., [0, 1, 2, 3, 4, 0]]), "repeats an item"),
        (create_sampler_class(lambda items: items - 10**6), "item indices from 0 to"),
        (create_sampler_class(lambda items: items.float()), "as torch.int64"),
        (create_sampler_class(lambda items: items.transpose(1, 2).reshape(items.shape)), "one to one"),
        (create_sampler_class(lambda items: items.repeat(1, 2, 1)), "family.ways=5"),
        (create_count_sampler_class(1, 0), "has no queries"),
        (create_count_sampler_class(1, 20), "which has 20 items"),
        (create_count_sampler_class(1.5, 2), "shots must be non-negative integers"),
        (create_count_sampler_class(1, 2, query_width=9), "10 queries, but the width is 9"),
    ],
)
def test_evaluation_refuses_a_defective_sampler(sampler_class, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.evaluate("nearest", ts.family("glyphs", sampler=sampler_class), episodes=2)


def test_way_without_queries_stays_valid_unless_it_has_no_support():
    sampler_class = create_count_sampler_class(torch.tensor([1, 1, 0]), torch.tensor([2, 0, 0]))
    query = ts.family("glyphs", sampler=sampler_class, ways=3).episodes("test", [0]).query
    assert query.ways.tolist() == [[True, True, False]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change_items", "message"),
    [
        (lambda items: items[..., [0, 1, 2, 3, 4, 0]], "repeats an item"),
        (lambda items: items.transpose(1, 2).reshape(items.shape), "one to one"),
        (lambda items: items[..., torch.randperm(items.shape[-1])], "global random generator"),
        (lambda items: items.flip(0), "alone and in a batch"),
    ],
)
def test_check_reports_a_defective_sampler(change_items, message):
    report = ts.check_family(ts.family("glyphs", sampler=create_sampler_class(change_items)))
    assert not report
    assert message in str(report)
