"""Each metric learner, on raw features, agrees with a direct implementation of its equations."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch.nn.functional import pad
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.agents.metric.distances import COSINE_SCALE
from tasksuite.protocol.runner import compute_training_loss

FEATURES = np.random.default_rng(0).normal(size=(360, 4)).astype(np.float32)
FAMILY = ts.family(FEATURES, label=np.arange(360) % 30, ways=3, shots=3, queries=2)
EPISODE = FAMILY.episodes("train", [0])
SUPPORT_X = EPISODE.support.x[0]
SUPPORT_Y = EPISODE.support.y[0]
SUPPORT_ONE_HOT = torch.eye(3)[SUPPORT_Y]
QUERY_X = EPISODE.query.x[0]
QUERY_ONE_HOT = torch.eye(3)[EPISODE.key.y[0]]
CLASS_MEANS = torch.stack([SUPPORT_X[way == SUPPORT_Y].mean(0) for way in range(3)])
SEEDS = torch.zeros(1, dtype=torch.int64)


def create_learner(name, **options):
    return ts.learner(name, FAMILY, {"backbone": "identity", **options}).eval()


def predict_probabilities(learner, episode=EPISODE):
    return ts.play(learner, episode).predictions[0].logits[0].softmax(-1).detach()


def compute_softmax_weights(references, distance):
    """Return the softmax of the negative distances from each query to the references, using SciPy's distances."""
    if distance == "euclidean":
        distances = cdist(QUERY_X, references, "sqeuclidean")
    else:
        distances = COSINE_SCALE * cdist(QUERY_X, references, "cosine")
    return (-torch.from_numpy(distances).float()).softmax(-1)


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
def test_protonet_compares_queries_with_class_means(distance):
    expected = compute_softmax_weights(CLASS_MEANS, distance)
    assert_close(predict_probabilities(create_learner("protonet", distance=distance)), expected)


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
def test_matching_sums_attention_by_class(distance):
    expected = compute_softmax_weights(SUPPORT_X, distance) @ SUPPORT_ONE_HOT
    assert_close(predict_probabilities(create_learner("matching", distance=distance)), expected)


def test_one_shot_matching_gradient_equals_protonet_gradient():
    episode = FAMILY.with_size(shots=1).episodes("train", [0])
    query_x = episode.query.x.clone().requires_grad_()
    episode = episode._replace(query=episode.query._replace(x=query_x))

    def compute_query_gradient(name):
        loss = compute_training_loss(create_learner(name, distance="cosine"), [episode], SEEDS)
        return torch.autograd.grad(loss, query_x)

    assert_close(compute_query_gradient("matching"), compute_query_gradient("protonet"))


def test_full_context_support_embedding_is_residual_bidirectional_lstm():
    learner = create_learner("matching", readings=2)
    lstm = torch.nn.LSTM(4, 4, bidirectional=True)
    lstm_weights = {}
    for cell, suffix in zip(learner.support_lstms, ("_l0", "_l0_reverse"), strict=True):
        lstm_weights |= {name + suffix: weight for name, weight in cell.state_dict().items()}
    lstm.load_state_dict(lstm_weights)
    forward_outputs, backward_outputs = lstm(SUPPORT_X)[0].chunk(2, -1)
    assert_close(learner.adapt(EPISODE.support).x[0], SUPPORT_X + forward_outputs + backward_outputs)


def test_full_context_embeddings_change_predictions():
    probabilities = predict_probabilities(create_learner("matching", readings=2))
    assert not torch.allclose(probabilities, predict_probabilities(create_learner("matching")), atol=1e-3)


def test_siamese_loss_is_balanced_pair_cross_entropy():
    pair_logits = 4 - torch.from_numpy(cdist(QUERY_X, SUPPORT_X, "cityblock")).float() / 2
    probabilities = torch.stack([pair_logits[:, way == SUPPORT_Y].amax(1) for way in range(3)], 1).sigmoid()
    log_likelihoods = QUERY_ONE_HOT * probabilities.log() + (1 - QUERY_ONE_HOT) * (1 - probabilities).log() / 2
    assert_close(compute_training_loss(create_learner("siamese"), [EPISODE], SEEDS), -log_likelihoods.sum(1).mean())


def test_relation_loss_is_squared_error_of_scores():
    learner = create_learner("relation")
    logits = [torch.stack([learner.compute_relation_logits(query, mean) for mean in CLASS_MEANS]) for query in QUERY_X]
    expected = (torch.stack(logits).sigmoid() - QUERY_ONE_HOT).square().sum(1).mean()
    assert_close(compute_training_loss(learner, [EPISODE], SEEDS), expected)


def test_imp_with_one_cluster_equals_protonet():
    probabilities = predict_probabilities(create_learner("imp", clusters=1, variance=0.5))
    assert_close(probabilities, predict_probabilities(create_learner("protonet")))


def test_imp_finds_both_modes_of_bimodal_class():
    support_x = pad(torch.tensor([-9.0, 9.2, -9.2, 9.0, 1.0, 1.2])[None, :, None], (0, 3))
    support_y = torch.tensor([[0, 0, 0, 0, 1, 1]])
    query_x = torch.tensor([[[8.0, 0.0, 0.0, 0.0]]])
    episode = ts.Round.labelled(support_x, support_y, query_x, torch.tensor([[0]]), ways=2)
    learner = create_learner("imp", variance=0.5)

    clusters = learner.adapt(episode.support)

    assert clusters.labels[clusters.mask].tolist() == [0, 1, 0, 0]
    assert_close(clusters.means[clusters.mask][1:, 0], torch.tensor([1.1, -9.1, 9.1]))
    assert predict_probabilities(learner, episode).argmax() == 0
    assert predict_probabilities(create_learner("protonet"), episode).argmax() == 1


def test_imp_threshold_matches_formula():
    class_means = pad(torch.tensor([[[0.0], [1.1]]]), (0, 3))
    between_class_variance = torch.tensor([0.0, 1.1]).var(correction=0) / 4
    expected = -2 * 0.5 * math.log(0.1) + 4 * 0.5 * math.log(1 + between_class_variance / 0.5)
    threshold = create_learner("imp", variance=0.5).compute_threshold(class_means, torch.ones(1, 2, dtype=torch.bool))
    assert threshold.item() == pytest.approx(expected)


def test_gnn_equals_one_graph_per_query_without_edges_from_query():
    learner = create_learner("gnn", layers=2)
    (layer,) = learner.layers
    label_retention = layer.label_retention_logit.sigmoid()
    for query, probabilities in zip(QUERY_X, predict_probabilities(learner), strict=True):
        features = torch.cat([SUPPORT_X, query[None]])
        labels = torch.cat([SUPPORT_ONE_HOT, torch.full((1, 3), 1 / 3)])
        adjacency = layer.compute_edge_logits(features[:, None], SUPPORT_X[None]).softmax(1)
        labels = label_retention * labels + (1 - label_retention) * adjacency @ SUPPORT_ONE_HOT
        features = features + layer.node_network(torch.cat([features, adjacency @ SUPPORT_X], 1))
        output_weights = learner.output_layer.compute_edge_logits(features[-1], features[:-1]).softmax(0)
        assert_close(probabilities, output_weights @ labels[:-1])


def test_hallucinator_prototypes_average_real_and_generated_examples():
    learner = create_learner("hallucinator", imagined=2)
    generated_x = learner.generate_examples(SUPPORT_X[None], SEEDS)[0].detach()
    assert not torch.allclose(generated_x[:, 0], generated_x[:, 1])
    augmented_x = torch.cat([SUPPORT_X[:, None], generated_x], 1)
    class_means = torch.stack([augmented_x[way == SUPPORT_Y].mean((0, 1)) for way in range(3)])
    assert_close(predict_probabilities(learner), compute_softmax_weights(class_means, "euclidean"))


def test_hallucinator_without_generated_examples_equals_protonet():
    probabilities = predict_probabilities(create_learner("hallucinator", imagined=0))
    assert_close(probabilities, predict_probabilities(create_learner("protonet")))
