"""The ridge and logistic learners, against scikit-learn, a Gaussian process and finite differences."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.protocol.runner import compute_training_loss, map_tensors

QUERY_COUNT = 4
BOTH_FORMS = pytest.mark.parametrize(("item_count", "feature_count"), [(9, 30), (40, 5)], ids=["dual", "primal"])


class Problem(NamedTuple):
    family: ts.Family
    episode: ts.Round
    x: np.ndarray
    y: np.ndarray
    query_x: np.ndarray


def split_problem(x, y, ways):
    """Return a task whose queries are the first rows, and whose support is the rest. `ways=0` is regression."""
    family = ts.family(x, label=y) if ways else ts.family(x, target=y, task=np.zeros(len(x)))
    arrays = (x[QUERY_COUNT:], y[QUERY_COUNT:], x[:QUERY_COUNT], y[:QUERY_COUNT])
    episode = ts.Round.labelled(*(torch.tensor(array)[None] for array in arrays), ways)
    return Problem(family, episode, *arrays[:3])


def create_problem(item_count, feature_count, ways):
    rng = np.random.default_rng(0)
    row_count = item_count + QUERY_COUNT
    x = rng.normal(size=(row_count, feature_count)) * 4 / feature_count**0.5 + 0.3
    y = np.arange(row_count) % ways if ways else rng.normal(size=(row_count, 2)) + 3
    return split_problem(x, y, ways)


@torch.no_grad()
def predict_queries(name, family, episode, **options):
    return ts.play(ts.learner(name, family, {"backbone": "identity", **options}).double(), episode).predictions[0]


@BOTH_FORMS
def test_ridge_mean_matches_scikit_learn(item_count, feature_count):
    family, episode, x, y, query_x = create_problem(item_count, feature_count, ways=0)
    prediction = predict_queries("ridge", family, episode, penalty=2.0)
    assert_close(prediction.mean[0].numpy(), Ridge(alpha=2.0).fit(x, y).predict(query_x))


@BOTH_FORMS
def test_ridge_variance_matches_gaussian_process_with_flat_mean_prior(item_count, feature_count):
    family, episode, x, y, query_x = create_problem(item_count, feature_count, ways=0)
    all_x = np.concatenate([x, query_x])
    kernel = all_x @ all_x.T / 2.0 + 1e6 + np.eye(len(all_x))
    support_kernel = kernel[:item_count, :item_count]
    cross_kernel = kernel[item_count:, :item_count]
    covariance = kernel[item_count:, item_count:] - cross_kernel @ np.linalg.solve(support_kernel, cross_kernel.T)
    noise_variance = (np.diag(y.T @ np.linalg.solve(support_kernel, y)) + 2 * 0.5**2) / (item_count + 1)
    expected = np.sqrt(np.diag(covariance)[:, None] * noise_variance)
    assert_close(predict_queries("ridge", family, episode, penalty=2.0).scale[0].numpy(), expected, rtol=1e-4, atol=0)


@BOTH_FORMS
def test_ridge_classifier_fits_one_hot_targets(item_count, feature_count):
    family, episode, x, y, query_x = create_problem(item_count, feature_count, ways=3)
    logits = predict_queries("ridge", family, episode, penalty=2.0).logits[0]
    expected = Ridge(2.0).fit(x, np.eye(3)[y]).predict(query_x)
    assert np.ptp(logits.numpy() / expected) < 1e-6


@BOTH_FORMS
def test_logistic_matches_scikit_learn_at_its_defaults(item_count, feature_count):
    family, episode, x, y, query_x = create_problem(item_count, feature_count, ways=3)
    expected = LogisticRegression(alpha=0.1, tol=1e-10).fit(x, y).predict_proba(query_x)
    actual = predict_queries("logistic", family, episode).logits[0].softmax(-1)
    assert_close(actual.numpy(), expected, atol=5e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "family_name"), [("ridge", "sinusoid"), ("ridge", "glyphs"), ("logistic", "glyphs")])
def test_meta_gradient_matches_finite_difference(name, family_name):
    family = ts.family(family_name)
    learner = ts.learner(name, family, {"backbone": "mlp"}).double()
    episode = family.episodes("train", [0])
    episode = map_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, episode)

    def compute_loss():
        embedded_episode = episode.with_inputs(lambda x: learner.embed(x[0])[None])
        return compute_training_loss(learner, [embedded_episode], torch.arange(1))

    for parameter in (learner.penalty.raw, learner.encoder[1].weight):
        (gradient,) = torch.autograd.grad(compute_loss(), parameter)
        direction = gradient / gradient.norm()
        losses = []
        for step_size in (1e-6, -2e-6):
            parameter.data += step_size * direction
            losses.append(compute_loss().item())
        assert (losses[0] - losses[1]) / 2e-6 == pytest.approx(gradient.norm().item(), rel=1e-3)


@pytest.mark.parametrize(("name", "family_name"), [("ridge", "sinusoid"), ("mean", "line"), ("logistic", "glyphs")])
def test_empty_support_gives_finite_scores(name, family_name):
    options = {} if name == "mean" else {"learner.backbone": "identity"}
    assert np.isfinite([row.mean for row in ts.evaluate(name, family_name, shots=0, episodes=3, options=options)]).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ridge", "logistic"])
def test_large_sparse_support_matches_scikit_learn_without_factorising(name, monkeypatch):
    monkeypatch.delattr(torch.linalg, "inv_ex")
    rng = np.random.default_rng(0)
    labels = np.arange(604) % 3
    density = 0.02 + 0.02 * (np.arange(550) % 3 == labels[:, None])
    features = rng.random((604, 550)) * (rng.random((604, 550)) < density)
    family, episode, x, y, query_x = split_problem(features, labels, ways=3)
    episode = episode._replace(support=episode.support._replace(mask=torch.arange(600)[None] < 590))
    if name == "ridge":
        expected = torch.tensor(15 * Ridge(10.0).fit(x[:590], np.eye(3)[y[:590]]).predict(query_x)).softmax(-1)
    else:
        expected = torch.tensor(LogisticRegression(alpha=0.1, tol=1e-7).fit(x[:590], y[:590]).predict_proba(query_x))
    assert_close(predict_queries(name, family, episode).logits[0].softmax(-1), expected, atol=2e-3, rtol=0)
