"""Each built-in subclass of MAML reduces to MAML, ProtoNet or plain gradient descent in a special case."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.agents.gradient.meta_lstm import encode_log_and_sign
from tasksuite.protocol.runner import compute_training_loss

LINES = ts.family("line", queries=4)
GLYPHS = ts.family("glyphs", ways=3, shots=2, queries=1)
SEEDS = torch.arange(2)
BOTH_FAMILIES = pytest.mark.parametrize("family", [LINES, GLYPHS], ids=["values", "classes"])


def compute_outputs(learner, family):
    """Return the logits or the means for two validation tasks."""
    return ts.play(learner.eval(), family.episodes("val", range(2))).predictions[0][0].detach()


def run_gradient_descent(coefficients, x, y, step_count, learning_rate):
    """Return the slopes and the intercept of a linear model, after steps on the mean squared error."""
    x = torch.nn.functional.pad(x, (0, 1), value=1.0)
    for _ in range(step_count):
        coefficients = coefficients - learning_rate * 2 * (x.T @ (x @ coefficients - y[:, 0])) / len(x)
    return coefficients


def get_head_coefficients(learner):
    return torch.cat([parameter.detach().flatten() for parameter in learner.network.head.out.parameters()])


@pytest.mark.slow
@BOTH_FAMILIES
def test_untrained_meta_sgd_equals_maml(family):
    options = {"backbone": "mlp", "inner_steps": 3}
    expected = compute_outputs(ts.learner("maml", family, options), family)
    assert_close(compute_outputs(ts.learner("meta-sgd", family, options), family), expected)


def test_meta_sgd_has_a_signed_learning_rate_for_each_weight():
    learner = ts.learner("meta-sgd", LINES, {"backbone": "identity"})
    learner.gains[0].data = torch.tensor([2.0])
    learner.gains[1].data = torch.tensor([-3.0])
    support, query, _ = LINES.episodes("val", [0])
    rates = torch.tensor([0.02, -0.03])
    slope, intercept = run_gradient_descent(get_head_coefficients(learner), support.x[0], support.y[0], 1, rates)
    assert_close(compute_outputs(learner, LINES)[0], slope * query.x[0] + intercept)


@BOTH_FAMILIES
def test_meta_lstm_equals_maml_only_with_constant_gates(family):
    options = {"backbone": "mlp", "inner_steps": 3}
    expected = compute_outputs(ts.learner("maml", family, options), family)
    learner = ts.learner("meta-lstm", family, options)
    assert not torch.allclose(compute_outputs(learner, family), expected, atol=1e-6)
    learner.gates.load_state_dict({"weight": learner.gates.weight * 0, "bias": torch.tensor([99.0, 0.0])})
    assert_close(compute_outputs(learner, family), expected)


def test_meta_lstm_encodes_log_magnitude_and_sign():
    expected = torch.tensor([[0, -1], [-1, np.exp(-2.0)]]).float()
    assert_close(encode_log_and_sign(torch.tensor([-1.0, np.exp(-12.0)]).float()), expected)


def test_every_meta_lstm_parameter_gets_a_gradient():
    learner = ts.learner("meta-lstm", LINES)
    compute_training_loss(learner, [LINES.episodes("val", range(2))], SEEDS).backward()
    assert all(parameter.grad.any() for parameter in learner.parameters())


def test_anil_runs_gradient_descent_on_fixed_features():
    learner = ts.learner("anil", LINES, {"inner_steps": 2})
    support, query, _ = LINES.episodes("val", [0])
    support_features = learner.embed(support.x[0]).detach()
    coefficients = run_gradient_descent(get_head_coefficients(learner), support_features, support.y[0], 2, 0.01)
    expected = learner.embed(query.x[0]).detach() @ coefficients[:-1] + coefficients[-1]
    assert_close(compute_outputs(learner, LINES)[0, :, 0], expected)


def test_anil_adapts_only_the_head_on_rewards():
    learner = ts.learner("anil", ts.family("navigation"))
    assert set(learner.get_initial_weights()) == {"head.log_scale", "head.out.weight", "head.out.bias"}


def test_proto_maml_without_steps_equals_protonet():
    expected = compute_outputs(ts.learner("protonet", GLYPHS, {"backbone": "mlp"}), GLYPHS)
    actual = compute_outputs(ts.learner("proto-maml", GLYPHS, {"backbone": "mlp", "inner_steps": 0}), GLYPHS)
    assert_close(actual.log_softmax(-1), expected.log_softmax(-1))


def test_proto_maml_without_steps_equals_protonet_online():
    family = ts.family("glyphs", ways=3, online=12)

    def predict_rounds(name, **options):
        learner = ts.learner(name, family, {"backbone": "identity", **options}).eval()
        return [prediction.point() for prediction in ts.play(learner, family.episodes("val", range(4))).predictions[1:]]

    assert_close(predict_rounds("proto-maml", inner_steps=0), predict_rounds("protonet"))


def test_proto_maml_steps_lower_the_support_loss():
    support = GLYPHS.episodes("val", range(2)).support
    rounds = [ts.Round.labelled(support.x, support.y, support.x, support.y, 3)]
    initial_loss, adapted_loss = (
        compute_training_loss(
            ts.learner("proto-maml", GLYPHS, {"backbone": "mlp", "inner_steps": count}).eval(), rounds, SEEDS
        )
        for count in (0, 3)
    )
    assert adapted_loss < initial_loss


def test_reptile_gradient_is_initial_minus_adapted_weights():
    learner = ts.learner("reptile", LINES, {"backbone": "identity"})
    episode = LINES.episodes("val", range(2))
    compute_training_loss(learner, [episode], SEEDS).backward()
    x = torch.cat([episode.support.x, episode.query.x], 1)
    y = torch.cat([episode.support.y, episode.key.y], 1)
    initial = get_head_coefficients(learner)
    adapted = torch.stack([run_gradient_descent(initial, *task, 5, 0.01) for task in zip(x, y, strict=True)])
    assert_close(torch.cat([parameter.grad.flatten() for parameter in learner.parameters()]), initial - adapted.mean(0))


def test_scratch_runs_gradient_descent_without_training():
    learner = ts.learner("scratch", LINES, {"backbone": "identity", "inner_clip": None})
    support, query, _ = LINES.episodes("val", [0])
    slope, intercept = run_gradient_descent(get_head_coefficients(learner), support.x[0], support.y[0], 30, 0.02)
    assert learner.ready
    assert_close(compute_outputs(learner, LINES)[0], slope * query.x[0] + intercept)


def test_finetune_training_loss_ignores_the_support():
    learner = ts.learner("finetune", LINES, {"backbone": "identity"})
    episode = LINES.episodes("val", [0])
    slope, intercept = get_head_coefficients(learner)
    expected = (slope * episode.query.x + intercept - episode.key.y).square().mean() + np.log(np.pi) / 2
    assert_close(compute_training_loss(learner, [episode], SEEDS[:1]), expected)
