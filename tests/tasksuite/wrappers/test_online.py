from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.wrappers.online import collect_rounds


@pytest.fixture(scope="module")
def glyph_rounds():
    return collect_rounds(ts.family("glyphs", online=50).episodes("test", range(3)))


def test_each_label_follows_its_query(glyph_rounds):
    assert len(glyph_rounds) == 50
    assert glyph_rounds[0].support.x.shape[1] == 0
    for previous_round, next_round in pairwise(glyph_rounds):
        assert torch.equal(next_round.support.x, previous_round.query.x)
        assert torch.equal(next_round.support.y, previous_round.key.y)


def test_no_item_repeats(glyph_rounds):
    x = torch.cat([round_.query.x for round_ in glyph_rounds], 1)
    assert len(x[0].unique(dim=0)) == 50


def test_class_counts_vary(glyph_rounds):
    labels = torch.cat([round_.key.y for round_ in glyph_rounds], 1)
    assert len(labels[0].bincount().unique()) > 1


@pytest.mark.slow
@pytest.mark.parametrize("ways", [5, 15])
def test_scores_are_broken_down_by_class_occurrence(ways):
    centres = np.repeat(np.eye(60, dtype=np.float32), 20, 0)
    x = centres + np.random.default_rng(0).normal(0, 0.01, centres.shape).astype(np.float32)
    family = ts.family(x, label=np.repeat(np.arange(60), 20), online=4 * ways, ways=ways)
    rows = {row.metric: row for row in ts.evaluate("nearest", family, split="all", episodes=50)}
    assert rows["accuracy@2"].mean == rows["accuracy@4"].mean == 1
    assert rows["accuracy"].shots == 0
    assert rows["accuracy@1"].mean < 1.5 / ways  # After the first item, it predicts only classes that it has seen.


@pytest.mark.parametrize("options", [{"shots": 3}, {"unlabelled": 1}])
def test_support_options_are_rejected(options):
    with pytest.raises(ts.UsageError, match="no support"):
        ts.family("glyphs", online=10, **options)


def test_polynomial_is_online_by_default():
    assert len(collect_rounds(ts.family("polynomial").episodes("test", [0]))) == 64


def test_offline_polynomial_is_a_cubic_with_the_documented_std():
    support = ts.family("polynomial", online=0, shots=60).episodes("test", range(200)).support
    powers = torch.cartesian_prod(*[torch.arange(4)] * 3)
    monomials = (support.x.double()[:, :, None] ** powers[powers.sum(1) <= 3]).prod(-1)
    coefficients = torch.linalg.lstsq(monomials, support.y.double()).solution
    assert_close(monomials @ coefficients, support.y.double(), atol=1e-4, rtol=0)
    assert abs(coefficients.std() - 0.2) < 0.01


def test_user_regression_data_can_be_online():
    x = torch.arange(600.0)[:, None]
    family = ts.family(x, target=x[:, 0].sin(), task=list(range(30)) * 20, online=8)
    assert len(collect_rounds(family.episodes("test", [0]))) == 8


def test_too_long_an_episode_names_the_online_option():
    with pytest.raises(ts.UsageError, match=r"Lower family\.online"):
        ts.family("glyphs", online=200).validate_split("test")


def test_figure_shows_all_labels_in_order():
    family = ts.family("glyphs", online=12)
    (axes,) = ts.show(family, learner="nearest").axes
    expected = [str(int(round_.key.y)) for round_ in collect_rounds(family.episodes("test", [0]))]
    assert [text.get_text().split()[0] for text in axes.texts] == expected


def test_figure_shows_all_values_in_order():
    (axes,) = ts.show("polynomial").axes
    expected = [float(round_.key.y) for round_ in collect_rounds(ts.family("polynomial").episodes("train", [0]))]
    assert axes.lines[0].get_ydata().tolist() == expected


def test_every_position_has_a_score_and_their_mean_is_the_total():
    means = {row.metric: row.mean for row in ts.evaluate("nearest", ts.family("line", online=23), episodes=4)}
    curve = {metric: mean for metric, mean in means.items() if "@" in metric}
    assert list(curve) == [f"mse@{position}" for position in range(1, 24)]
    assert np.mean(list(curve.values())) == pytest.approx(means["mse"])
