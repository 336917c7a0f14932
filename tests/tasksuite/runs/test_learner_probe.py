"""A user's learner is repaired to equal its correct equivalent, or refused with the defect and its fix."""

from dataclasses import fields

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

import tasksuite as ts
from tasksuite.checks.run import DEFAULT_FAMILIES, FALLBACK_FAMILIES
from tasksuite.core import registry
from tasksuite.nn.parameters import has_trainable_parameters
from tasksuite.runs import factory
from tasksuite.runs.learner_probe import probe_learner

INPUTS = np.random.default_rng(0).normal(size=(600, 4)).astype("float32")
LABELS = np.arange(600) % 30
OPTIONS = {"learner.backbone": "identity"}
CHEAP_OPTIONS = {"inner_steps": 2, "budget": 1000}


class Centroids(ts.FewShot):
    def adapt(self, support):
        labels = support.one_hot()
        return labels.mT @ support.x / labels.sum(1)[..., None].clamp(min=1)

    def answer(self, adapted, query):
        return ts.Categorical.among(-(query.x[:, :, None] - adapted[:, None]).square().sum(-1), query.ways)


def transform_queries(transform):
    class Transformed(Centroids):
        def answer(self, adapted, query):
            return super().answer(adapted, query._replace(x=transform(query.x)))

    return Transformed


class GatedCentring(Centroids):
    def __init__(self, spec, options):
        super().__init__(spec, options)
        self.gate = nn.Parameter(torch.zeros(()))

    def answer(self, adapted, query):
        return super().answer(adapted, query._replace(x=query.x - self.gate * query.x.mean(1, keepdim=True)))


class CentredEmbedding(Centroids):
    def embed(self, x):
        return x - x.mean(0)


class TaskCentring(Centroids):
    def adapt(self, support):
        return super().adapt(support) - support.x.mean()


class StoredCentroids(Centroids):
    def adapt(self, support):
        self.centroids = super().adapt(support)

    def answer(self, adapted, query):
        return super().answer(self.centroids, query)


class DriftingBuffer(Centroids):
    def __init__(self, spec, options):
        super().__init__(spec, options)
        self.register_buffer("mean", torch.zeros(4))

    def adapt(self, support):
        self.mean.lerp_(support.x.mean((0, 1)), 0.01)
        return super().adapt(support)


class RandomInitialisation(Centroids):
    def adapt(self, support):
        centroids = super().adapt(support)
        return centroids + 0.1 * torch.randn_like(centroids)


def evaluate_scores(learner, **options):
    return ts.evaluate(learner, ts.family((INPUTS, LABELS)), episodes=4, options=OPTIONS | options)


def average_neighbours(x):
    indices = torch.cdist(x, x).topk(10, largest=False).indices
    return x[torch.arange(len(x))[:, None, None], indices].mean(2)


class OneShotCentring(Centroids):
    def adapt(self, support):
        return super().adapt(support), support.x.shape[1] == support.ways.shape[1]

    def answer(self, adapted, query):
        centroids, is_one_shot = adapted
        return super().answer(centroids, query._replace(x=query.x - is_one_shot * query.x.mean(1, keepdim=True)))


MIXING_LEARNERS = {
    "neighbours": (transform_queries(average_neighbours), "depends on the other queries"),
    "one shot": (OneShotCentring, "depends on the other queries"),
    "queries": (transform_queries(lambda x: x - x.mean(1, keepdim=True)), "depends on the other queries"),
    "query count": (transform_queries(lambda x: x / x.shape[1]), "depends on the other queries"),
    "tasks": (TaskCentring, "depend on the other tasks"),
    "task count": (transform_queries(lambda x: x / len(x)), "depend on the other tasks"),
    "embedding": (CentredEmbedding, "embed method mixes"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXING_LEARNERS)
def test_mixing_learner_needs_transductive_option(name):
    learner, message = MIXING_LEARNERS[name]
    with pytest.raises(ts.UsageError, match=rf"{message}.*learner\.transductive=true"):
        evaluate_scores(learner)
    assert evaluate_scores(learner, **{"learner.transductive": True})[0].transductive


def test_mixing_behind_zero_gate_is_refused_before_training():
    with pytest.raises(ts.UsageError, match="GatedCentring is not declared transductive"):
        ts.Trainer(ts.family((INPUTS, LABELS)), GatedCentring, OPTIONS)


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (StoredCentroids, r"stores information about a task in self\.centroids"),
        (DriftingBuffer, "changes its parameter or buffer 'mean'"),
        (transform_queries(lambda x: x + torch.randn_like(x)), "global random generator"),
        (transform_queries(lambda x: x if np.random.rand() > 0.05 else 2 * x), "global random generator"),
        (transform_queries(lambda x: x[..., None].squeeze()), "fails on a batch of 1 query"),
    ],
)
def test_defective_learner_is_refused_before_prediction(learner, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.predict(learner, (INPUTS[:5], LABELS[:5]), INPUTS[5:8], options=OPTIONS)


def test_functional_dropout_is_disabled_in_evaluation():
    actual = evaluate_scores(transform_queries(functional.dropout))
    np.testing.assert_array_equal(actual.scores, evaluate_scores(Centroids).scores)


def test_in_place_learner_leaves_its_inputs_unchanged():
    family = ts.family((INPUTS, LABELS))
    learner = ts.learner(transform_queries(lambda x: x.mul_(2)), family, {"backbone": "identity"})
    probe_learner(learner, family)
    episode = family.episodes("test", [0])
    ts.play(learner, episode)
    assert torch.equal(episode.query.x, family.episodes("test", [0]).query.x)


def test_prediction_that_mutates_the_state_does_not_affect_the_next():
    class Shifting(Centroids):
        def answer(self, adapted, query):
            return super().answer(adapted.add_(1), query)

    family = ts.family((INPUTS, LABELS))
    learner = ts.learner(Shifting, family, {"backbone": "identity"})
    probe_learner(learner, family)
    support, query, key = family.episodes("test", [0])
    state = learner.observe(learner.init(torch.tensor([0])), support)
    first, second = (learner.predict(state, query).log_prob(key.y) for _ in range(2))
    assert torch.equal(first, second)


def test_moving_average_outside_the_state_dict_is_refused():
    class MovingCentre(Centroids):
        centre = 0.0

        def embed(self, x):
            features = super().embed(x)
            if self.training:
                self.centre = 0.9 * self.centre + 0.1 * features.detach().mean(0)
            return functional.normalize(features - self.centre, dim=-1)

    with pytest.raises(ts.UsageError, match=r"accumulates self\.centre .*register_buffer"):
        ts.Trainer(ts.family((INPUTS, LABELS)), MovingCentre)


def test_random_initialisation_in_adaptation_is_seeded():
    first, second = (evaluate_scores(RandomInitialisation).scores for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_global_generator_in_adapt_with_seeds_is_seeded():
    class RandomWithSeeds(RandomInitialisation):
        def adapt_with_seeds(self, support, seeds):
            return RandomInitialisation.adapt(self, support)

    first, second = (evaluate_scores(RandomWithSeeds).scores for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_user_inner_loop_requires_second_derivative():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.square()

        @staticmethod
        @once_differentiable
        def backward(context, gradient):
            return 2 * gradient * context.saved_tensors[0]

    class Descent(Centroids):
        def adapt(self, support):
            with torch.enable_grad():
                centroids = super().adapt(support).requires_grad_()
                (gradient,) = torch.autograd.grad(Square.apply(centroids).sum(), centroids, create_graph=self.training)
            return centroids - 0.1 * Square.apply(gradient)

    with pytest.raises(ts.UsageError, match="calls Square, whose backward pass"):
        ts.Trainer(ts.family((INPUTS, LABELS)), Descent, {"learner.backbone": "mlp"})


def create_subclass(base):
    class Subclass(base):
        def predict(self, state, query):
            return super().predict(state, query)

    return Subclass


@pytest.mark.parametrize("name", ["protonet", "matching"])
def test_tie_between_logits_is_not_taken_for_query_mixing(name):
    family = ts.family("glyphs")  # An untrained conv4 gives the probe's images nearly equal features.
    probe_learner(ts.learner(create_subclass(factory.resolve_learner_class(name)), family), family)


@pytest.mark.slow
@pytest.mark.parametrize("name", registry.list_loadable_names("learner"))
def test_subclass_of_built_in_learner_is_accepted_unchanged(name):
    base = factory.resolve_learner_class(name)
    subclass = create_subclass(base)
    families = (ts.family(family, **options) for family, options in DEFAULT_FAMILIES + FALLBACK_FAMILIES)
    family = next((family for family in families if not base.objection(family.spec)), None)
    if family is None:
        pytest.skip("It runs on no offline family.")
    option_names = {field.name for field in fields(base.Options)}
    options = {key: value for key, value in CHEAP_OPTIONS.items() if key in option_names}
    learner = factory.build_learner(subclass, family, options)
    probe_learner(learner, family, training=has_trainable_parameters(learner))
    assert "predict" not in vars(learner)
    assert not learner.traits.has_side_effects
