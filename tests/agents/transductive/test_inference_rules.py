"""Each batched rule equals a direct implementation of its equations for one task, in float64."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity, cross_entropy, normalize, one_hot
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.agents.transductive import laplacianshot, pt_map, tim

TRANSDUCTIVE_LEARNERS = ["tim", "alpha-tim", "laplacianshot", "pt-map"]
LEARNERS = ["simpleshot", *TRANSDUCTIVE_LEARNERS]
FEATURE_COUNT = 12
TIM_OPTIONS = {"iterations": 30, "inner_lr": 0.01}


def sample_cluster(rng):
    center = rng.normal(size=FEATURE_COUNT)
    while True:
        yield center + rng.normal(size=FEATURE_COUNT)


def create_family(shots=2, queries=5):
    return ts.family(sample_cluster, ways=3, shots=shots, queries=queries)


def sample_episode(shots=2, task_count=3):
    episode = create_family(shots).episodes("test", range(task_count))
    return episode.with_inputs(torch.Tensor.double)


def create_learner(name, **options):
    defaults = TIM_OPTIONS if name.endswith("tim") else {}
    return ts.learner(name, create_family(), {"backbone": "identity"} | defaults | options).eval()


def compute_probabilities(name, episode, **options):
    (prediction,) = ts.play(create_learner(name, **options), episode).predictions
    return prediction.logits.softmax(-1)


def compute_class_means(support, labels):
    return torch.stack([support[labels == label].mean(0) for label in labels.unique()])


def compute_squared_distances(x, centers):
    return (x[:, None] - centers).square().sum(-1)


def run_simpleshot(support, labels, queries, center=False):
    mean = support.mean(0) if center else 0
    class_means = compute_class_means(normalize(support - mean), labels)
    return (-8 * compute_squared_distances(normalize(queries - mean), class_means)).softmax(1)


def run_tim(support, labels, queries, support_weight=0.1, conditional_weight=0.1, marginal_weight=1.0, alpha=None):
    def compute_entropy(probabilities):
        if alpha is None:
            return -(probabilities * probabilities.log()).sum(-1)
        return (1 - probabilities.pow(alpha).sum(-1)) / (alpha - 1)

    support = normalize(support)
    queries = normalize(queries)
    weights = compute_class_means(support, labels).requires_grad_()
    optimizer = torch.optim.Adam([weights], lr=TIM_OPTIONS["inner_lr"])
    for _ in range(TIM_OPTIONS["iterations"]):
        probabilities = (-7.5 * compute_squared_distances(queries, weights)).softmax(1)
        loss = support_weight * cross_entropy(-7.5 * compute_squared_distances(support, weights), labels)
        loss += conditional_weight * compute_entropy(probabilities).mean()
        loss -= marginal_weight * compute_entropy(probabilities.mean(0))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return (-7.5 * compute_squared_distances(queries, weights.detach())).softmax(1)


def run_laplacianshot(support, labels, queries, rectify=True, neighbours=2):
    support = normalize(support)
    queries = normalize(queries)
    prototypes = compute_class_means(support, labels)
    if rectify:
        queries = queries + support.mean(0) - queries.mean(0)
        items = torch.cat([support, queries])
        weights = (10 * cosine_similarity(items[:, None], prototypes[None], dim=2)).softmax(1)
        rows = [(weights[:, way, None] * items)[weights.argmax(1) == way].mean(0) for way in labels.unique()]
        prototypes = torch.stack(rows)
    nearest_indices = compute_squared_distances(queries, queries).argsort(1)[:, 1 : neighbours + 1]
    affinities = one_hot(nearest_indices, len(queries)).sum(1).double()
    distances = compute_squared_distances(queries, prototypes)
    assignments = (-distances).softmax(1)
    for _ in range(20):
        assignments = (0.7 * affinities @ assignments - distances).softmax(1)
    return assignments


def run_pt_map(support, labels, queries):
    def preprocess(x):
        x = normalize(x.sign() * (x.abs() + 1e-6).sqrt())
        return normalize(x - x.mean(0))

    def compute_plan(centers):
        plan = (-10 * compute_squared_distances(queries, centers)).exp().numpy()
        for _ in range(1000):
            plan *= len(queries) / len(centers) / plan.sum(0)
            plan /= plan.sum(1, keepdims=True)
        return torch.from_numpy(plan)

    support = preprocess(support)
    queries = preprocess(queries)
    centers = compute_class_means(support, labels)
    for _ in range(3):
        assignments = torch.cat([one_hot(labels), compute_plan(centers)])
        estimates = assignments.T @ torch.cat([support, queries]) / assignments.sum(0)[:, None]
        centers = centers + 0.2 * (estimates - centers)
    return compute_plan(centers)


def assert_equals_reference(actual, episode, run_reference, tolerance=1e-6, **options):
    support, query, _ = episode
    for task in range(len(actual)):
        item_mask = support.mask[task]
        query_mask = query.mask[task]
        arguments = (support.x[task, item_mask], support.y[task, item_mask], query.x[task, query_mask])
        assert_close(actual[task, query_mask], run_reference(*arguments, **options), atol=tolerance, rtol=0)


@pytest.fixture
def episode():
    """Three tasks with different numbers of support items and queries, whose padding is NaN."""
    support, query, key = sample_episode()
    support_mask = torch.arange(6) < torch.tensor([[6], [5], [6]])
    query_mask = torch.arange(15) >= torch.tensor([[0], [4], [7]])
    support = support._replace(x=torch.where(support_mask[..., None], support.x, torch.nan), mask=support_mask)
    query = query._replace(x=torch.where(query_mask[..., None], query.x, torch.nan), mask=query_mask)
    return ts.Round(support, query, key)


@pytest.mark.parametrize("center", [False, True])
def test_simpleshot_equals_reference(episode, center):
    assert_equals_reference(
        compute_probabilities("simpleshot", episode, center=center), episode, run_simpleshot, center=center
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"support_weight": 1.0, "conditional_weight": 0.5, "marginal_weight": 2.0}])
def test_tim_equals_autograd_with_adam(episode, options):
    assert_equals_reference(compute_probabilities("tim", episode, **options), episode, run_tim, **options)


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [1.5, 7.0])
def test_alpha_tim_equals_autograd_with_adam(episode, alpha):
    actual = compute_probabilities("alpha-tim", episode, alpha=alpha)
    assert_equals_reference(actual, episode, run_tim, support_weight=1.0, conditional_weight=1.0, alpha=alpha)


@pytest.mark.parametrize(("shots", "alpha"), [(1, 2.0), (3, 5.0), (5, 7.0)])
def test_default_alpha_follows_shots(shots, alpha):
    episode = sample_episode(shots)
    assert_close(compute_probabilities("alpha-tim", episode), compute_probabilities("alpha-tim", episode, alpha=alpha))


@pytest.mark.parametrize("options", [{}, {"rectify": False}, {"neighbours": 9}, {"neighbours": 50}])
def test_laplacianshot_equals_reference(episode, options):
    actual = compute_probabilities("laplacianshot", episode, **options)
    assert_equals_reference(actual, episode, run_laplacianshot, **options)


@pytest.mark.slow
def test_pt_map_equals_reference(episode):
    assert_equals_reference(compute_probabilities("pt-map", episode, iterations=3), episode, run_pt_map, tolerance=2e-3)


def test_transport_balances_classes_whose_kernel_underflows():
    logits = torch.tensor([[[0.0, 0.0, 0.0, 0.0], [-400.0, -300.0, -200.0, -150.0]]])
    masks = (torch.ones(1, 4, dtype=torch.bool), torch.ones(1, 2, 1, dtype=torch.bool))
    potentials = pt_map.solve_transport(logits, *masks, torch.zeros(1, 2, 1))
    assert (logits + potentials).argmax(1).tolist() == [[0, 0, 1, 1]]


@pytest.mark.parametrize(("name", "module"), [("tim", tim), ("laplacianshot", laplacianshot)])
def test_chunk_size_changes_no_prediction(episode, name, module, monkeypatch):
    expected = compute_probabilities(name, episode)
    monkeypatch.setattr(module, "_MAX_CHUNK_VALUES", 100)
    assert_close(compute_probabilities(name, episode), expected)


@pytest.mark.parametrize("name", ["tim", "alpha-tim", "laplacianshot"])
def test_task_with_fewer_queries_than_classes_uses_nearest_mean(name):
    support, query, key = sample_episode()
    query_mask = torch.arange(15) < torch.tensor([[15], [2], [15]])
    episode = ts.Round(support, query._replace(mask=query_mask), key)
    actual = compute_probabilities(name, episode)
    assert_close(actual[1, :2], compute_probabilities("simpleshot", episode)[1, :2])
    assert_close(actual[::2], compute_probabilities(name, ts.Round(support, query, key))[::2])


@pytest.mark.parametrize("name", LEARNERS)
def test_empty_support_gives_uniform_prediction(name):
    support, query, key = sample_episode()
    episode = ts.Round(support._replace(mask=torch.zeros_like(support.mask)), query, key)
    assert_close(compute_probabilities(name, episode), torch.full((3, 15, 3), 1 / 3, dtype=torch.float64))


@pytest.mark.parametrize("name", LEARNERS)
def test_class_without_examples_is_least_likely(name):
    support, query, key = sample_episode()
    episode = ts.Round(support._replace(mask=support.y != 1), query, key)
    assert (compute_probabilities(name, episode).argmin(-1) == 1).all()


@pytest.mark.parametrize("name", LEARNERS)
def test_zero_features_give_finite_predictions(name):
    assert compute_probabilities(name, sample_episode().with_inputs(torch.zeros_like)).isfinite().all()


@pytest.mark.parametrize("name", LEARNERS)
def test_frozen_backbone_needs_no_training_and_results_are_marked(name):
    results = ts.evaluate(create_learner(name), create_family(), episodes=4)
    assert results[0].transductive == (name != "simpleshot")


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSDUCTIVE_LEARNERS)
def test_transduction_beats_simpleshot_on_balanced_queries(name):
    family = create_family(shots=1, queries=15)
    baseline = ts.evaluate(create_learner("simpleshot"), family, episodes=200)[0]
    assert ts.evaluate(create_learner(name), family, episodes=200)[0].mean > baseline.mean + 0.02


@pytest.mark.parametrize("query_count", [1, 20])
@pytest.mark.parametrize("name", LEARNERS)
def test_predict_separates_distant_clusters(name, query_count):
    labels = np.arange(4 + query_count) % 2
    x = 5 * np.eye(2)[labels] + np.random.default_rng(0).normal(scale=0.1, size=(len(labels), 2))
    support = (x[:4], np.array(["a", "b"])[labels[:4]])
    answers = ts.predict(name, support, x[4:], options={"learner.backbone": "identity"})
    assert [answer.prediction for answer in answers] == ["ab"[label] for label in labels[4:]]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tim", {"learner.transductive": False}, "must be true"),
        ("alpha-tim", {"learner.alpha": 1}, "alpha"),
        ("pt-map", {"learner.max_classes": 10}, "no weights to pretrain"),
        ("laplacianshot", {"learner.laplacian_weight": 0, "learner.neighbours": 3}, "no effect"),
    ],
)
def test_invalid_options_are_refused(name, options, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.evaluate(name, create_family(), episodes=1, options={"learner.backbone": "identity"} | options)
