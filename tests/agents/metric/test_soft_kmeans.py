import numpy as np
import pytest
import torch
from scipy import special, stats
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.protocol import concatenate_items

# A one-dimensional episode with one labelled example of each of two classes.
SUPPORT_X = np.array([0.0, 2.0])
UNLABELLED_X = np.array([0.5, 1.2, 2.4, 6.0])
QUERY_X = 1.1
DISTANCES = (UNLABELLED_X[:, None] - SUPPORT_X) ** 2  # item way


def create_learner(name, **options):
    return ts.learner(name, ts.family("glyphs"), {"backbone": "identity", **options})


def to_inputs(values):
    return torch.tensor(values).float().view(1, -1, 1)


def assert_prediction_uses_assignments(learner, assignments):
    prototypes = (SUPPORT_X + UNLABELLED_X @ assignments) / (1 + assignments.sum(0))
    expected = special.softmax(-((QUERY_X - prototypes) ** 2))
    labels = torch.tensor([[0, 1]])
    episode = ts.Round.labelled(to_inputs(SUPPORT_X), labels, to_inputs(QUERY_X), labels[:, :1], ways=2)
    unlabelled = ts.Evidence.from_unlabelled(to_inputs(UNLABELLED_X), episode.query.ways)
    episode = episode._replace(support=concatenate_items([episode.support, unlabelled]))
    logits = ts.play(learner, episode).predictions[0].logits[0, 0]
    assert logits.softmax(-1).detach().numpy() == pytest.approx(expected, abs=1e-4)


def test_soft_kmeans_matches_paper_equations():
    assert_prediction_uses_assignments(create_learner("soft-kmeans"), special.softmax(-DISTANCES, 1))


def test_distractor_cluster_matches_paper_equations():
    radius = 3
    distractor_distances = UNLABELLED_X**2 / radius**2 + np.log(radius)
    assignments = special.softmax(-np.column_stack([DISTANCES, distractor_distances]), 1)[:, :2]
    assert_prediction_uses_assignments(create_learner("soft-kmeans-cluster", radius=radius), assignments)


def test_masked_soft_kmeans_matches_paper_equations():
    learner = create_learner("soft-kmeans-masked")
    normalized = DISTANCES / DISTANCES.mean(0)
    statistics = np.column_stack(
        [normalized.min(0), normalized.max(0), normalized.var(0), stats.skew(normalized), stats.kurtosis(normalized)]
    )
    threshold, slope = learner.mask_network(torch.tensor(statistics).float()).exp().detach().numpy().T
    assignments = special.softmax(-DISTANCES, 1) * special.expit(slope * (threshold - normalized))
    assert_prediction_uses_assignments(learner, assignments)


def predict_logits(learner, family, episode_count):
    return ts.play(learner, family.episodes("test", range(episode_count))).predictions[0].logits


@pytest.mark.parametrize("name", ["soft-kmeans", "soft-kmeans-cluster", "soft-kmeans-masked"])
def test_refinement_without_unlabelled_items_equals_protonet(name):
    family = ts.family("glyphs", shots=2)
    expected = predict_logits(ts.learner("protonet", family, {"backbone": "mlp"}), family, 9)
    assert torch.equal(predict_logits(ts.learner(name, family, {"backbone": "mlp"}), family, 9), expected)


@pytest.mark.parametrize("name", ["protonet", "maml", "recurrent", "ridge", "cnp", "transformer"])
def test_other_learners_except_transformer_ignore_unlabelled_items(name):
    supervised_family = ts.family("glyphs")
    learner = ts.learner(name, supervised_family, {"backbone": "mlp"}).eval()
    supervised_logits = predict_logits(learner, supervised_family, 3)
    semi_supervised_logits = predict_logits(learner, ts.family("glyphs", unlabelled=2, distractors=1), 3)
    assert torch.allclose(supervised_logits, semi_supervised_logits, atol=1e-5) == (name != "transformer")


def test_protonet_refined_at_evaluation_equals_soft_kmeans():
    training_options = {"learner.backbone": "mlp", "train.val_episodes": 2, "train.pool": 10}
    run = ts.train("glyphs", "protonet", steps=2, ways=5, options=training_options)
    soft_kmeans = ts.learner("soft-kmeans", run.family, {"backbone": "mlp"})
    soft_kmeans.load_state_dict(run.learner.state_dict())
    options = {"family.unlabelled": 5}

    refined_score = ts.evaluate(run, episodes=20, options=options | {"learner.refine": 1})[1].mean

    assert_close(refined_score, ts.evaluate(soft_kmeans, "glyphs", episodes=20, options=options)[1].mean)
    assert refined_score != ts.evaluate(run, episodes=20, options=options)[1].mean
