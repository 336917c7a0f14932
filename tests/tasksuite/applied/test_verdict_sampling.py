"""The sampler and the metric of the families whose binary labels have a fixed meaning."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import tasksuite as ts
from tasksuite.protocol.metrics import AUROC
from tasksuite.samplers import Verdicts


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans(), st.booleans()), max_size=12))
def test_auroc_matches_scikit_learn_with_ties_and_padding(items):
    scores, y, valid_mask = map(torch.tensor, zip(*items, (0, True, True), (1, False, True), strict=True))
    prediction = ts.Categorical(torch.stack([0.0 * scores, 1.0 * scores], -1)[None])
    auroc = AUROC.score(prediction, ts.Key(y[None].long(), valid_mask[None].float()))
    assert float(auroc[0, 0]) == pytest.approx(roc_auc_score(y[valid_mask], scores[valid_mask]))


@pytest.mark.slow
@given(st.lists(st.tuples(*[st.integers(0, 5)] * 4), max_size=4), st.integers(0, 4), st.integers(1, 4), st.booleans())
def test_sampler_respects_task_sides_and_label_counts(task_counts, shots, queries, has_query_tag):
    # The four counts of a task are those of its support no, support yes, query no and query yes items.
    counts = torch.tensor([(2, 3, 1, 2), *filter(any, task_counts)])
    codes = torch.repeat_interleave(counts.flatten())
    item_tasks = codes // 4
    item_labels = codes % 2
    is_query_item = codes % 4 > 1
    tags = {"yes": item_labels == 1}
    if has_query_tag:
        tags["asked"] = is_query_item
    pool = ts.Pool(torch.arange(len(codes)), counts.sum(1), list(map(str, counts)), tags=tags)
    streams = ts.Stream.of("task", torch.arange(6)), ts.Stream.of("data", torch.arange(6))
    support, query, key = Verdicts(shots, queries).sample_episodes(pool, *streams)
    assert torch.equal(Verdicts(shots + 1, queries).sample_episodes(pool, *streams).query.x, query.x)

    for episode in range(6):
        support_items = support.x[episode, support.mask[episode]]
        query_items = query.x[episode, query.mask[episode]]
        items = torch.cat([support_items, query_items])
        y = torch.cat([support.y[episode, support.mask[episode]], key.y[episode, query.mask[episode]]])
        assert len(items.unique()) == len(items)
        assert len(item_tasks[items].unique()) == 1
        assert torch.equal(item_labels[items], y)

        support_counts, query_counts = counts[item_tasks[items[0]]].view(2, 2)
        if has_query_tag:
            assert not is_query_item[support_items].any()
            assert is_query_item[query_items].all()
        else:
            total_counts = support_counts + query_counts
            query_counts = (total_counts // 2).clamp(max=queries)
            support_counts = total_counts - query_counts
        assert query_counts.min() > 0
        assert torch.equal(item_labels[query_items].bincount(), query_counts.clamp(max=queries))
        assert torch.equal(item_labels[support_items].bincount(minlength=2), support_counts.clamp(max=shots))
