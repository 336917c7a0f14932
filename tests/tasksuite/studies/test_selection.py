from dataclasses import dataclass

import pytest
import torch

import tasksuite as ts
from tasksuite import spaces
from tasksuite.predictions import Normal

pytestmark = pytest.mark.slow

# `maml` has three candidates, and `rl2` has two.
UNEQUAL_VARIANTS = {
    "narrow": {"base": "rl2", "learner.width": 8},
    "maml": {"sweep": {"learner.inner_lr": [0.001, 0.002, 0.003]}},
}


class Constant(ts.Learner):
    @dataclass(frozen=True)
    class Options:
        value: float = 0.0

    def init(self, seeds):
        return ()

    def observe(self, state, evidence):
        return state

    def predict(self, state, query):
        return Normal.around(torch.full_like(query.x, self.options.value))


@dataclass(frozen=True)
class SplitDependentTarget(ts.Family):
    """Its target is 1 on the validation split and 2 on the test split."""

    spec = ts.Spec(spaces.values(), spaces.values())

    def episodes(self, split, indices):
        x = torch.ones(len(indices), 1, 1)
        return ts.Round.labelled(x, x, x, x * (2 if split == "test" else 1))


def test_only_best_candidate_on_validation_is_tested(tmp_path, skip_report):
    sweep = {"learner.value": [0.0, 1.1, 2.0]}
    outcome = ts.compare(SplitDependentTarget(), [Constant], tmp_path, sweep=sweep, choose=True, episodes=4)
    (row,) = outcome.results.only("mse")
    assert (row.learner, row.split, row.learner_options) == ("Constant", "test", {"value": 1.1})
    assert row.mean == pytest.approx(0.81)
    assert len(list(tmp_path.glob("scores/*"))) == 3 + 1  # validation and test


def test_unequal_candidate_counts_are_rejected(run_small_study):
    with pytest.raises(ts.UsageError, match="maml has 3, rl2 has 2"):
        run_small_study("line", "maml,rl2,narrow,random", choose=True, variants=UNEQUAL_VARIANTS)


def test_budget_equalizes_candidate_counts(run_small_study):
    outcome = run_small_study("line", "maml,rl2,narrow,random", choose=True, budget=2, variants=UNEQUAL_VARIANTS)
    assert sorted(path.name.split("-")[1] for path in outcome.path.glob("runs/*")) == ["maml", "maml", "rl2", "rl2"]
    assert [row.learner for row in outcome.results.only("mse")] == ["maml", "rl2", "random"]


def test_skipping_a_hard_cell_gives_no_advantage(run_small_study):
    outcome = run_small_study(
        "bandit",
        "maml",
        ways=[2, 9],
        episodes=300,
        sweep={"learner.max_ways": [2, 9]},
        choose=True,
        family={"ways": 2},
        learner={"head": "learned", "inner_lr": 2.0},
        train={"ways": 2, "tasks": 8},
    )
    assert [row.ways for row in outcome.results.only("return")] == [2, 9]
