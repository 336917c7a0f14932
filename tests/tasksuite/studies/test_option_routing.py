import re

import pytest
from torch import nn

import tasksuite as ts
from tasksuite.wrappers.chain import get_wrapper_options

IDENTITY_BACKBONE = {"learner.backbone": "identity"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("families", "learners", "keys", "location"),
    [
        ("line,sinusoid", "maml,cnp", {"train.entropy": 0.5}, "train.entropy"),
        ("line", "maml", {"sweep": {"train.entropy": [0, 0.5]}}, "sweep.train.entropy"),
        ("line", "maml", {"learner.discount": 0.5}, "learner.discount"),
        ("line", "nearest", {"train.lr": 0.1}, "train.lr"),
        ("line", "nearest", {"family.train_tasks": 3}, "family.train_tasks"),
        ("line", "nearest", {"seeds": 3}, "seeds"),
        ("line", "maml", {"transfer": True}, "transfer"),
        ("line", "nearest", {"adaptation": [1, 2]}, "adaptation"),
        ("line", "ridge", {"test_sweep": {"learner.penalty": [1, 2]}}, "test_sweep.learner.penalty"),
        ("line,bandit", "maml", {"variants": {"line": {"train.entropy": 0.5}}}, "variants.line.train.entropy"),
        ("line", "maml,nearest", {"variants": {"nearest": {"train.lr": 0.5}}}, "variants.nearest.train.lr"),
        ("glyphs", "nearest", {"distractors": [0, 2]}, "distractors"),
        ("glyphs", "nearest", {"family.distractors": 2}, "family.distractors"),
        ("glyphs", "nearest", {"test_sweep": {"family.distractors": [2]}}, "test_sweep.family.distractors"),
    ],
)
def test_option_without_effect_on_any_pair_is_refused(families, learners, keys, location, plan_jobs):
    with pytest.raises(ts.UsageError, match=f"^{re.escape(location)} has no effect"):
        plan_jobs(families, learners, **keys)


@pytest.mark.slow
@pytest.mark.parametrize("is_trained", [False, True])
def test_mixing_backbone_is_refused_before_any_job(is_trained, plan_jobs):
    backbone = nn.Sequential(nn.Flatten(), nn.Softmax(0), *([nn.Linear(784, 2)] if is_trained else []))
    with pytest.raises(ts.UsageError, match=r"\(Softmax\) mixes them"):
        plan_jobs("glyphs", "protonet", **{"learner.backbone": backbone})


@pytest.mark.slow
def test_option_goes_only_to_pairs_that_use_it(plan_jobs):
    line_job, bandit_job = plan_jobs("line,bandit", "maml", **{"train.entropy": 0.5, "learner.later": 0.5})
    assert line_job.options == {}
    assert bandit_job.options == {"train.entropy": 0.5, "learner.later": 0.5}


@pytest.mark.slow
def test_sweep_trains_one_run_for_pair_that_ignores_it(plan_jobs):
    jobs = plan_jobs("line,bandit", "maml", sweep={"train.entropy": [0, 0.5]})
    assert [job.options.get("train.entropy") for job in jobs] == [None, 0, 0.5]


@pytest.mark.slow
def test_swept_update_rule_receives_its_own_options(plan_jobs):
    keys = {"sweep": {"train.update": ["ppo", "trpo"]}, "train.lr": 0.01, "train.kl": 0.03}
    ppo_job, trpo_job = plan_jobs("bandit", "maml", **keys)
    assert ppo_job.options == {"train.update": "ppo", "train.lr": 0.01}
    assert trpo_job.options == {"train.update": "trpo", "train.kl": 0.03}


@pytest.mark.parametrize(
    "keys",
    [
        {"unlabelled": [0, 5], "distractors": [2]},
        {"unlabelled": [0, 5], "family.distractors": 2},
        {"sweep": {"family.unlabelled": [0, 5]}, "family.distractors": 2},
        {"test_sweep": {"family.unlabelled": [5]}, "family.distractors": 2},
    ],
)
def test_distractors_need_unlabelled_items_in_only_one_cell(keys, plan_jobs):
    jobs = plan_jobs("glyphs", "soft-kmeans", **IDENTITY_BACKBONE, **keys)
    cell_options = [get_wrapper_options(evaluation.cell) for job in jobs for evaluation in job.evaluations]
    assert {(0, 2), (5, 2)} <= {(options.unlabelled, options.distractors) for options in cell_options}


@pytest.mark.parametrize("keys", [{}, {"adaptation": [], "test_sweep": {"learner.test_steps": [3]}}])
def test_option_that_only_altered_tests_use_is_kept(keys, plan_jobs):
    options = {"learner.inner_steps": 0, "learner.inner_lr": 0.1}
    (job,) = plan_jobs("line", "maml", **options, **keys)
    assert job.options == options
