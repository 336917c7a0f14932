"""Evaluation of runs and learners over a grid of ways and shots."""

import gc

import numpy as np
import pytest
import torch
from scipy import stats

import tasksuite as ts
from tasksuite.predictions import Categorical
from tasksuite.protocol.metrics import ACCURACY, compute_task_scores
from tasksuite.scoring.statistics import compute_ci95


@pytest.fixture(scope="module")
def run():
    return ts.train("glyphs", "protonet", steps=30, options={"train.pool": 20, "train.val_episodes": 10})


def test_ci95_is_the_student_t_interval():
    scores = np.random.default_rng(0).normal(size=12)
    low, high = stats.ttest_1samp(scores, 0).confidence_interval()
    assert compute_ci95(scores) == pytest.approx((high - low) / 2)
    assert compute_ci95(scores[:1]) is None


@pytest.mark.slow
def test_cached_embeddings_score_as_separately_played_episodes(run):
    results = ts.evaluate(run, episodes=20)
    with torch.no_grad():
        reversed_scores = [
            compute_task_scores(ACCURACY, ts.play(run.learner, run.family.episodes("test", [index])))
            for index in reversed(range(20))
        ]
    assert results.scores[0].tolist() == torch.cat(reversed_scores[::-1]).tolist()


@pytest.mark.slow
def test_grid_embeds_each_image_once_and_changes_no_weight(run):
    initial_weights = {name: tensor.clone() for name, tensor in run.learner.state_dict().items()}
    batch_sizes = []
    with run.learner.encoder.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(output))):
        results = ts.evaluate(run, ways=[2, 20], shots="1,5", episodes=300)
    assert sum(batch_sizes) <= len(run.family.pool("test").items)
    assert all(torch.equal(tensor, initial_weights[name]) for name, tensor in run.learner.state_dict().items())
    accuracy = {(row.ways, row.shots): row.mean for row in results if row.metric == "accuracy"}
    assert accuracy[2, 5] > accuracy[2, 1] > accuracy[20, 1] > 0.3


@pytest.mark.slow
def test_learner_that_reads_only_query_positions_scores_at_chance():
    class Positional(ts.Learner):
        def init(self, seeds):
            return None

        def observe(self, state, evidence):
            return None

        def predict(self, state, query):
            assert query._fields == ("x", "mask", "ways")
            return Categorical(torch.eye(5).repeat_interleave(5, 0).expand(len(query.x), -1, -1))

    row = ts.evaluate(Positional, "glyphs")[0]
    assert row.mean == pytest.approx(0.2, abs=2 * row.ci95_episodes)


@pytest.mark.slow
def test_all_learners_are_scored_on_the_same_episodes(run):
    trained_row = ts.evaluate(run, episodes=5)[0]
    untrained_row = ts.evaluate("nearest", "glyphs", episodes=5)[0]
    assert trained_row.fingerprint == untrained_row.fingerprint
    assert trained_row.fingerprint != ts.evaluate(run, split="val", episodes=5)[0].fingerprint
    assert (trained_row.seed, untrained_row.seed) == (0, None)


@pytest.mark.slow
def test_every_cell_is_validated_before_any_is_played(run):
    with (
        run.learner.encoder.register_forward_hook(lambda *_: pytest.fail("An episode was played.")),
        pytest.raises(ts.UsageError, match="500 ways requested, but the test split has 400"),
    ):
        ts.evaluate(run, ways=[5, 500])


def count_tensor_bytes():
    gc.collect()
    return sum(value.untyped_storage().nbytes() for value in gc.get_objects() if type(value) is torch.Tensor)


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["maml", "transformer"])
def test_memory_does_not_grow_with_training_and_evaluation(learner):
    trainer = ts.Trainer("sinusoid", learner, {"train.tasks": 2})
    byte_counts = []
    for step_count, episode_count in ((10, 10), (192, 500)):
        for _ in range(step_count):
            trainer.step()
        ts.evaluate(trainer.learner, "sinusoid", episodes=episode_count)
        byte_counts.append(count_tensor_bytes())
    assert byte_counts[1] <= byte_counts[0]


@pytest.mark.slow
def test_non_finite_score_raises_diverged_error():
    run = ts.train("line", "maml", steps=2)
    with pytest.raises(ts.DivergedError, match="mse is not a number"):
        ts.evaluate(run, episodes=5, options={"learner.test_steps": 50, "learner.inner_lr": 1})


def test_breakdown_has_the_direction_of_its_metric():
    results = ts.evaluate("mean", ts.family("line", online=3), episodes=4, progress=False)
    assert {row.higher_is_better for row in results if row.metric.startswith("mse@")} == {False}
