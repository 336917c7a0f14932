"""A learner that remembers earlier episodes is refused, even if its memory takes effect only after many of them."""

import pytest
import torch

import tasksuite as ts
from tasksuite.agents.gradient.maml import MAML

OPTIONS = {"learner.backbone": "identity"}
WARM_UP_TASK_COUNT = 100  # More than the probe plays.


class SupportMean(ts.FewShot):
    targets = (ts.spaces.Box,)

    def adapt(self, support):
        return support.y.mean(1, keepdim=True)

    def answer(self, adapted, query):
        mean = adapted.expand(-1, query.x.shape[1], -1)
        return ts.Normal(mean, torch.ones_like(mean))


class MemoryBank(SupportMean):
    def __init__(self, spec, options):
        super().__init__(spec, options)
        self.bank = []

    def adapt(self, support):
        means = super().adapt(support)
        self.bank.extend(means)
        return means if len(self.bank) < WARM_UP_TASK_COUNT else (means + torch.stack(self.bank).mean(0)) / 2


class TaskCounter(SupportMean):
    task_count = 0

    def adapt(self, support):
        self.task_count += len(support.y)
        return super().adapt(support)


class DelayedShift(TaskCounter):
    def adapt(self, support):
        return super().adapt(support) + (self.task_count > WARM_UP_TASK_COUNT)


def evaluate_learner(learner, episode_count=2 * WARM_UP_TASK_COUNT):
    return ts.evaluate(learner, "line", episodes=episode_count, options=OPTIONS)


@pytest.mark.parametrize(("learner", "attribute"), [(MemoryBank, "bank"), (DelayedShift, "task_count")])
def test_delayed_memory_is_refused(learner, attribute):
    with pytest.raises(ts.UsageError, match=rf"stores information about a task in self\.{attribute},"):
        evaluate_learner(learner)


def test_delayed_memory_outside_the_instance_is_refused():
    seen_tasks = []

    class ClosureMemory(SupportMean):
        def adapt(self, support):
            seen_tasks.extend(support.y)
            return super().adapt(support) + (len(seen_tasks) > WARM_UP_TASK_COUNT)

    with pytest.raises(ts.UsageError, match="in an object outside its state"):
        evaluate_learner(ClosureMemory)


def test_delayed_memory_fails_its_job_in_a_study(tmp_path):
    outcome = ts.compare("line", DelayedShift, tmp_path / "study", episodes=200, options=OPTIONS, workers=1)
    assert "stores information about a task" in str(outcome.failures)


def test_memory_that_has_not_taken_effect_gives_a_warning(capsys):
    evaluate_learner(MemoryBank, episode_count=4)
    assert "MemoryBank changed self.bank during evaluation" in capsys.readouterr().err


def test_counter_that_no_prediction_reads_is_accepted():
    assert evaluate_learner(TaskCounter)[0].mean == evaluate_learner(SupportMean)[0].mean


def test_stateless_subclass_of_a_built_in_learner_gives_no_warning(capsys):
    class Subclass(MAML):
        def predict(self, state, query):
            return super().predict(state, query)

    ts.evaluate(ts.learner(Subclass, ts.family("line")), "line", episodes=4)
    assert "during evaluation" not in capsys.readouterr().err
