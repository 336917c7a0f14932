"""A subclass of MAML changes one part of the algorithm through its public methods."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.agents import MAML, ProtoMAML
from tasksuite.protocol import PackedRounds
from tasksuite.protocol.runner import compute_training_loss

LINES = ts.family("line", queries=4)
GLYPHS = ts.family("glyphs", ways=3, shots=2, queries=1)
SEEDS = torch.arange(2)


class FirstStepOnly(MAML):
    def get_learning_rate(self, name, step):
        return super().get_learning_rate(name, step) if step == 0 else 0.0


class DoubledLoss(MAML):
    def compute_inner_loss(self, prediction, batch, weights):
        return 2 * super().compute_inner_loss(prediction, batch, weights)


class BackboneOnly(MAML):
    def should_adapt(self, name):
        return name.startswith("encoder.")


class MultiStepMomentum(MAML):
    """Overrides every part that depends on the step."""

    def __init__(self, spec, options):
        super().__init__(spec, options)
        self.multipliers = torch.nn.Parameter(torch.linspace(1, 0.5, options.inner_steps))

    def get_learning_rate(self, name, step):
        return super().get_learning_rate(name, step) * self.multipliers[step]

    def update_weights(self, weights, gradients, loss, step, optimizer_state):
        velocities = {name: 0.5 * optimizer_state.get(name, 0) + gradients[name] for name in weights}
        return super().update_weights(weights, velocities, loss, step, optimizer_state)[0], velocities

    def training_loss(self, seeds, rounds, key):
        return -sum(prediction.log_prob(key.y).mean(1) for prediction in self.unroll_each_step(seeds, rounds))


def create_learner(learner_class, family, **options):
    return ts.learner(learner_class, family, {"backbone": "mlp", "inner_lr": 0.01, **options})


def predict_points(learner, family):
    return ts.play(learner, family.episodes("val", range(2))).predictions[0].point()


def test_learning_rate_depends_on_step():
    expected = predict_points(create_learner("maml", LINES, inner_steps=1), LINES)
    assert_close(predict_points(create_learner(FirstStepOnly, LINES, inner_steps=3), LINES), expected)


def test_doubled_inner_loss_equals_doubled_learning_rate():
    expected = predict_points(create_learner("maml", LINES, inner_steps=2, inner_lr=0.02), LINES)
    assert_close(predict_points(create_learner(DoubledLoss, LINES, inner_steps=2), LINES), expected)


def test_update_rule_with_state_equals_sgd_with_momentum():
    learner = create_learner(MultiStepMomentum, LINES, backbone="identity", inner_steps=3)
    learner.multipliers.data.fill_(1)
    support, query, _ = LINES.episodes("val", [0])
    network = torch.nn.Linear(1, 1)
    network.load_state_dict(learner.network.head.out.state_dict())
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(network(support.x), support.y).backward()
        optimizer.step()
    assert_close(predict_points(learner, LINES)[:1], network(query.x))


def test_excluded_parameters_are_meta_learned_but_not_adapted():
    learner = create_learner(BackboneOnly, GLYPHS, head="learned")
    episode = GLYPHS.episodes("val", range(2))
    adapted_names = learner.observe(learner.init(SEEDS), episode.support).weights.keys()
    assert adapted_names == dict(learner.network.encoder.named_parameters("encoder")).keys()
    compute_training_loss(learner, [episode], SEEDS).backward()
    assert learner.network.head.out.weight.grad.any()


def test_zero_head_that_is_not_adapted_is_refused():
    with pytest.raises(ts.UsageError, match=r"does not adapt head\.out\.weight.*learner\.head=learned"):
        create_learner(BackboneOnly, GLYPHS)


def test_variant_that_adapts_nothing_is_refused():
    with pytest.raises(ts.UsageError, match="false for every parameter"):
        create_learner(BackboneOnly, LINES, backbone="identity")


def create_rate_variant(get_multiplier):
    """Return a variant whose inner learning rates are multiplied by `get_multiplier(name, step)`."""

    class Rescaled(MAML):
        def get_learning_rate(self, name, step):
            return super().get_learning_rate(name, step) * get_multiplier(name, step)

    return Rescaled


@pytest.mark.parametrize(
    "get_multiplier",
    [lambda name, step: 0.0, lambda name, step: torch.zeros(()), lambda name, step: name != "head.out.weight"],
    ids=["number", "tensor", "head-only"],
)
def test_zero_head_with_zero_learning_rate_is_refused(get_multiplier):
    with pytest.raises(ts.UsageError, match=r"get_learning_rate is 0 for head\.out\.weight at every inner step"):
        ts.Trainer(GLYPHS, create_rate_variant(get_multiplier), {"learner.backbone": "mlp"})


@pytest.mark.parametrize(
    ("get_multiplier", "options"),
    [
        (lambda name, step: step, {"inner_steps": 2}),
        (lambda name, step: torch.zeros((), requires_grad=True), {}),
        (lambda name, step: 0.0, {"head": "learned"}),
        (lambda name, step: 1.0, {"inner_steps": 0}),
    ],
    ids=["later-step", "meta-learned", "learned-head", "no-adaptation"],
)
def test_other_zero_learning_rates_are_accepted(get_multiplier, options):
    learner = ts.learner(create_rate_variant(get_multiplier), GLYPHS, {"backbone": "mlp", **options})
    learner.validate_training()


def test_learned_inner_loss_without_second_derivatives_is_refused(omniglot_directory):
    family = ts.family("omniglot-generation", image="1x8x8", queries=1)
    with pytest.raises(ts.UsageError, match=r"inner_loss=learned is trained through the inner gradient"):
        ts.Trainer(family, "fomaml", {"learner.inner_loss": "learned"})


@pytest.mark.parametrize("name", ["head.out.bias", "head.out.unknown"])
def test_step_parameter_that_is_adapted_or_unknown_is_refused(name):
    class StepBias(MAML):
        def get_step_parameters(self, step):
            return {name: torch.zeros(1)}

    with pytest.raises(ts.UsageError, match=rf"StepBias\.get_step_parameters must return .*got {name}"):
        predict_points(create_learner(StepBias, LINES), LINES)


@pytest.mark.parametrize("backbone", ["mlp", "identity"])  # A dict of two weights could be unpacked as a pair.
@pytest.mark.parametrize(
    ("create_result", "description"), [(lambda weights: weights, "dict"), (lambda weights: (weights, None), "NoneType")]
)
def test_update_rule_that_omits_optimizer_state_is_refused(backbone, create_result, description):
    class Stateless(MAML):
        def update_weights(self, weights, gradients, loss, step, optimizer_state):
            return create_result(weights)

    message = rf"Stateless\.update_weights must return \(new_weights, optimizer_state\).*got .*{description}"
    with pytest.raises(ts.UsageError, match=message):
        ts.train(LINES, Stateless, steps=1, options={"learner.backbone": backbone}, progress=False)


@pytest.mark.parametrize("uses_loop", [False, True])
@pytest.mark.parametrize(
    ("compute_loss", "description"),
    [(lambda log_probs: -log_probs, r"a tensor of shape \[6\]"), (lambda log_probs: 0.0, "float")],
)
def test_inner_loss_that_is_not_a_scalar_tensor_is_refused(uses_loop, compute_loss, description):
    class Unreduced(MAML):
        def compute_inner_loss(self, prediction, batch, weights):
            return compute_loss(prediction.log_prob(batch.y))

    learner = create_learner(Unreduced, GLYPHS)
    learner.network.mapper.uses_loop = uses_loop
    with pytest.raises(ts.UsageError, match=rf"Unreduced\.compute_inner_loss must return a scalar.*got {description}"):
        predict_points(learner, GLYPHS)


@pytest.mark.parametrize("learner_class", [MAML, ProtoMAML])
def test_prediction_after_each_step_equals_that_of_a_shorter_inner_loop(learner_class):
    rounds = PackedRounds.from_rounds([GLYPHS.episodes("val", range(2))])
    actual = create_learner(learner_class, GLYPHS, inner_steps=3).unroll_each_step(SEEDS, rounds)
    expected = [create_learner(learner_class, GLYPHS, inner_steps=count).unroll(SEEDS, rounds) for count in (1, 2, 3)]
    assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("learner_class", [MAML, ProtoMAML])
def test_last_step_of_online_rounds_equals_unroll(learner_class):
    family = ts.family("glyphs", ways=3, online=4)
    learner = create_learner(learner_class, family, inner_steps=2)
    rounds = PackedRounds.from_rounds(ts.play(learner, family.episodes("val", range(2))).rounds)
    assert_close(learner.unroll_each_step(SEEDS, rounds)[-1], learner.unroll(SEEDS, rounds))


def test_checkpointing_preserves_step_indices_and_optimizer_state():
    learner = create_learner(MultiStepMomentum, LINES, inner_steps=10, inner_lr=0.001)
    support, query, _ = LINES.episodes("val", range(2))

    def compute_gradients():
        prediction = learner.predict(learner.observe(learner.init(SEEDS), support), query)
        return torch.autograd.grad(prediction.point().sum(), list(learner.parameters()))

    expected = compute_gradients()
    learner.traits = replace(learner.traits, uses_checkpointing=True)
    assert_close(compute_gradients(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_variant_keeps_the_traced_meta_gradient():
    trainer = ts.Trainer(LINES, MultiStepMomentum, {"learner.inner_steps": 2, "train.tasks": 2, "train.device": "cpu"})
    trainer.mode = "traced"
    actual = trainer.strategies[0].compute_gradient(0)
    assert trainer.mode == "traced"
    trainer.mode = "eager"
    assert_close(actual, trainer.strategies[0].compute_gradient(0), atol=1e-5, rtol=1e-4)
