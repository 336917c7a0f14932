"""A user's backbone is repaired to equal its sound equivalent, or refused with the name of the faulty layer."""

import random
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.agents.networks import encoders
from tasksuite.nn.backbone_profile import get_profiles
from tasksuite.protocol.runner import embed_inputs

WIDTH = 8
INPUTS = np.random.default_rng(0).normal(size=(600, 4)).astype("float32")
LABELS = np.arange(600) % 30
QUICK = {"train.tasks": 2, "train.val_episodes": 2, "train.lr": 0.02, "train.device": "cpu"}


@pytest.fixture(autouse=True)
def seed_torch():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


class Apply(nn.Module):
    """`function(self, x)` as a layer, with the given attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def create_linear(input_count=1, layer_class=nn.Linear):
    torch.manual_seed(0)
    return layer_class(input_count, WIDTH)


def create_backbone(*layers, input_count=1):
    return nn.Sequential(create_linear(input_count), *layers, nn.Tanh())


def train_and_score(learner, backbone, **options):
    run = ts.train("sinusoid", learner, steps=3, options=QUICK | {"learner.backbone": backbone} | options)
    return ts.evaluate(run, episodes=4)[0].mean


def create_trainer(learner, backbone, **options):
    return ts.Trainer("sinusoid", learner, QUICK | {"learner.backbone": backbone} | options)


def create_gated_mean(gate):
    return Apply(lambda layer, x: x + layer.gate.relu() * x.mean(0), gate=nn.Parameter(gate))


MIXING_LAYERS = {
    "functional batch norm": lambda: Apply(lambda _, x: functional.batch_norm(x, None, None, training=True)),
    "forced batch norm": lambda: Apply(lambda layer, x: layer.norm.train()(x), norm=nn.BatchNorm1d(WIDTH)),
    "centring": lambda: Apply(lambda _, x: x - x.mean(0)),
    "weak centring": lambda: Apply(lambda _, x: x - 0.001 * x.mean(0)),
    "batch maximum": lambda: Apply(lambda _, x: x / x.abs().max()),
    "batch size": lambda: Apply(lambda _, x: x / len(x)),
    "position": lambda: Apply(lambda _, x: x + torch.arange(len(x))[:, None]),
    "large batch": lambda: Apply(lambda _, x: x - x.mean(0) if len(x) >= 32 else x),
    "expert capacity": lambda: Apply(lambda _, x: x * ((x[:, :1] > 0).cumsum(0) + (x[:, :1] <= 0).cumsum(0) <= 8)),
    "softmax": lambda: nn.Softmax(0),
    "zero gate": lambda: create_gated_mean(torch.zeros(())),
    "negative gate": lambda: create_gated_mean(torch.full((WIDTH,), -5.0)),
    "lstm": lambda: Apply(lambda layer, x: layer.lstm(x[:, None])[0][:, 0], lstm=nn.LSTM(WIDTH, WIDTH)),
    "attention": lambda: nn.TransformerEncoderLayer(WIDTH, 2, WIDTH),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXING_LAYERS)
def test_layer_that_mixes_batch_items_is_refused_by_name(name):
    with pytest.raises(ts.UsageError, match=r"layer '1[.\w]*' .* mixes them.*learner\.transductive=true"):
        create_trainer("ridge", create_backbone(MIXING_LAYERS[name]()))


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["protonet", "maml", "anil", "cnp"])
def test_transductive_option_permits_mixing_and_marks_results(learner):
    backbone = create_backbone(MIXING_LAYERS["centring"](), input_count=4)
    options = QUICK | {"learner.backbone": backbone, "learner.transductive": True}
    run = ts.train(ts.family((INPUTS, LABELS)), learner, steps=2, options=options)
    few, many = (ts.evaluate(run, episodes=count) for count in (2, 6))
    assert few[0].transductive
    assert many.scores[1][:2] == pytest.approx(few.scores[1], rel=1e-4)  # Tasks do not share a batch.


def test_transductive_backbone_embeds_the_valid_queries_of_a_task_together():
    family = ts.family((INPUTS, LABELS))
    trainer = ts.Trainer(
        family,
        "protonet",
        {"learner.backbone": create_backbone(MIXING_LAYERS["centring"](), input_count=4), "learner.transductive": True},
    )
    query = family.episodes("test", [0, 1]).query
    query = query._replace(mask=query.mask & (torch.arange(query.mask.shape[1]) < 5))
    assert_close(embed_inputs(trainer.learner, query).x[1, :5], trainer.learner.embed(query.x[1, :5]))


def test_stored_run_with_mixing_backbone_opens_and_is_refused_only_on_use(tmp_path):
    backbone = {"learner.backbone": create_backbone(MIXING_LAYERS["centring"]())}
    ts.train("sinusoid", "ridge", tmp_path / "run", steps=1, options=QUICK | backbone | {"learner.transductive": True})
    run = ts.load(tmp_path / "run", options=backbone | {"learner.transductive": False})
    with pytest.raises(ts.UsageError, match="transductive=true"):
        ts.evaluate(run, episodes=2)


def test_mixing_in_training_mode_alone_is_refused_only_within_a_task():
    backbone = create_backbone(Apply(lambda layer, x: x - x.mean(0) if layer.training else x))
    create_trainer("ridge", backbone)
    with pytest.raises(ts.UsageError, match=r"layer '1' .* in training mode"):
        create_trainer("maml", backbone)


def test_mixing_backbone_is_not_trained_on_rewards():
    options = {"learner.backbone": nn.Sequential(nn.Flatten(), nn.Softmax(0)), "learner.transductive": True}
    with pytest.raises(ts.UsageError, match="cannot be trained on rewards"):
        ts.Trainer("navigation", "maml", options)


@pytest.mark.parametrize(
    "draw", [torch.randn_like, lambda x: np.random.rand(), lambda x: random.random()], ids=["torch", "numpy", "python"]
)
def test_noise_in_evaluation_mode_is_refused_by_name(draw):
    with pytest.raises(ts.UsageError, match=r"layer '1' \(Apply\) is random in evaluation mode"):
        ts.evaluate("scratch", "line", options={"learner.backbone": create_backbone(Apply(lambda _, x: x + draw(x)))})


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(()), np.random.rand, random.random], ids=["torch", "numpy", "python"]
)
def test_rare_layer_drop_in_evaluation_mode_is_refused(draw):
    with pytest.raises(ts.UsageError, match=r"layer '1' \(Apply\) is random in evaluation mode"):
        create_trainer("ridge", create_backbone(Apply(lambda _, x: x if draw() < 0.03 else 2 * x)))


def test_rare_draw_from_a_private_generator_is_not_taken_for_mixing():
    layer = Apply(lambda layer, x: x * (torch.rand(len(x), 1, generator=layer.rng) > 0.02), rng=torch.Generator())
    with pytest.raises(ts.UsageError, match="gives another output in each call"):
        create_trainer("ridge", create_backbone(layer), **{"learner.transductive": True})


def test_random_draw_without_effect_in_evaluation_mode_is_accepted():
    layer = Apply(lambda layer, x: x if torch.rand(()) < 0.1 and layer.training else 2 * x)
    assert np.isfinite(train_and_score("ridge", create_backbone(layer)))


def test_rescaling_that_an_outlier_triggers_is_mixing():
    layer = Apply(lambda _, x: x / x.abs().max() if x.abs().max() > 5 else x)
    with pytest.raises(ts.UsageError, match="mixes them in evaluation mode"):
        ts.Trainer(
            ts.family((INPUTS, LABELS)), "protonet", {"learner.backbone": nn.Sequential(layer, create_linear(4))}
        )


IMPUTATIONS = {
    "zeros": lambda x: torch.where(x == 0, x.mean(0), x),
    "rows of zeros": lambda x: torch.where((x == 0).all(1, keepdim=True), x.mean(0), x),
    "nan": lambda x: torch.where(x.isnan(), x.nanmean(0), x),
    "-999": lambda x: torch.where(x == -999, x.amax(0), x),
}


def create_imputing_trainer(learner, impute):
    backbone = nn.Sequential(Apply(impute), create_linear(4))
    return ts.Trainer(ts.family((INPUTS, LABELS)), learner, {"learner.backbone": backbone})


@pytest.mark.slow
@pytest.mark.parametrize("name", IMPUTATIONS)
def test_imputation_from_the_batch_is_mixing(name):
    with pytest.raises(ts.UsageError, match=r"layer '0' .* mixes them in evaluation mode"):
        create_imputing_trainer("protonet", lambda _, x: IMPUTATIONS[name](x))


def test_imputation_from_the_batch_in_training_mode_is_refused_within_a_task():
    with pytest.raises(ts.UsageError, match=r"layer '0' .* in training mode"):
        create_imputing_trainer("maml", lambda layer, x: IMPUTATIONS["zeros"](x) if layer.training else x)


def reject_nan(x):
    if x.isnan().any():
        raise ValueError("The inputs contain NaN.")
    return x


@pytest.mark.parametrize(
    "impute",
    [
        torch.nan_to_num,
        lambda x: torch.where(x == 0, x.mean(1, keepdim=True), x),
        lambda x: x / x.norm(dim=1, keepdim=True),
        reject_nan,
    ],
    ids=["constant", "row mean", "nan output", "validation"],
)
def test_per_item_handling_of_sentinels_is_accepted(impute):
    assert np.isfinite(create_imputing_trainer("protonet", lambda _, x: impute(x)).step())


class RunningMean:
    def __init__(self):
        self.mean = torch.zeros(WIDTH)

    def __call__(self, x):
        centred = x - self.mean.clone()
        self.mean.data.lerp_(x.detach().mean(0), 1e-6)
        return centred


def count_calls(layer, x):
    layer.call_count += 1
    return x if layer.call_count < 20 else 2 * x


ACCUMULATING_LAYERS = {
    "tracker": lambda: Apply(lambda layer, x: layer.tracker(x), tracker=RunningMean()),
    "trackers": lambda: Apply(lambda layer, x: layer.trackers["input"](x), trackers={"input": RunningMean()}),
    "call_count": lambda: Apply(count_calls, call_count=0),
}


@pytest.mark.parametrize("name", ACCUMULATING_LAYERS)
def test_attribute_state_is_restored_in_evaluation(name):
    network, _ = encoders.create_encoder(ts.spaces.values(1), create_backbone(ACCUMULATING_LAYERS[name]()))
    x = torch.ones(2, 1)
    outputs = [network.eval()(x) for _ in range(30)]
    assert torch.equal(outputs[-1], create_backbone()(x))


@pytest.mark.parametrize("name", ACCUMULATING_LAYERS)
def test_training_state_outside_the_state_dict_is_refused(name):
    with pytest.raises(ts.UsageError, match=rf"accumulates self\.1\.{name} .*register_buffer"):
        create_trainer("ridge", create_backbone(ACCUMULATING_LAYERS[name]()))


def test_lazy_batch_norm_is_trained():
    assert np.isfinite(train_and_score("ridge", create_backbone(nn.LazyBatchNorm1d())))


@dataclass
class EncoderOutput:
    logits: torch.Tensor
    features: torch.Tensor


def store_in_buffer(layer, x):
    layer.potential = 0.5 * x
    return layer.potential + 0.5 * x


def accumulate_hidden_state(layer, x):
    layer.hidden = x if layer.hidden is None else layer.hidden + x
    return layer.hidden


def append_to_history(layer, x):
    layer.history.append(x)
    return sum(layer.history)


def create_buffered(function, name, value):
    layer = Apply(function)
    layer.register_buffer(name, value)
    return layer


IDENTITY_LAYERS = {
    "tuple in training": lambda: Apply(lambda layer, x: (x.flip(1), x, x.sum()) if layer.training else x),
    "tuple": lambda: Apply(lambda _, x: (x.mean(1), x)),
    "dict": lambda: Apply(lambda _, x: {"logits": 2 * x, "features": x}),
    "dataclass": lambda: Apply(lambda _, x: EncoderOutput(2 * x, x)),
    "buffer": lambda: create_buffered(store_in_buffer, "potential", torch.zeros(0)),
    "hidden state": lambda: Apply(accumulate_hidden_state, hidden=None),
    "history": lambda: Apply(append_to_history, history=[]),
}


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["ridge", "maml"])
@pytest.mark.parametrize("name", IDENTITY_LAYERS)
def test_repaired_identity_layer_changes_no_score(name, learner):
    expected = train_and_score(learner, create_backbone())
    actual = train_and_score(learner, nn.Sequential(create_backbone(), IDENTITY_LAYERS[name]()))
    assert actual == pytest.approx(expected, rel=1e-4)


class MaxNormLinear(nn.Linear):
    limit = 1e6

    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-self.limit, self.limit)
        return super().forward(x)


EQUIVALENT_BACKBONES = {
    "in-place input": lambda: (
        nn.Sequential(Apply(lambda _, x: x.data.sub_(2)), create_linear(), nn.Tanh()),
        nn.Sequential(Apply(lambda _, x: x - 2), create_linear(), nn.Tanh()),
    ),
    "functional dropout": lambda: (
        create_backbone(Apply(lambda _, x: functional.dropout(x, 0.3))),
        create_backbone(nn.Dropout(0.3)),
    ),
    "rebound weight": lambda: (nn.Sequential(create_linear(1, MaxNormLinear), nn.Tanh()), create_backbone()),
    "legacy weight norm": lambda: (
        nn.utils.weight_norm(create_linear()),
        nn.utils.parametrizations.weight_norm(create_linear()),
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("learner", ["ridge", "maml"])
@pytest.mark.parametrize("name", EQUIVALENT_BACKBONES)
def test_repaired_backbone_scores_as_its_sound_equivalent(name, learner):
    faulty, sound = EQUIVALENT_BACKBONES[name]()
    assert train_and_score(learner, faulty) == pytest.approx(train_and_score(learner, sound), rel=1e-3)


@pytest.mark.parametrize("item_count", [0, 1])
def test_squeeze_is_repaired_for_small_batches(item_count):
    x = torch.ones(item_count, 1)
    network, _ = encoders.create_encoder(
        ts.spaces.values(1), create_backbone(Apply(lambda _, x: x[..., None].squeeze()))
    )
    assert_close(network(x), create_backbone()(x))


def test_used_legacy_spectral_norm_is_copied_and_trained():
    backbone = nn.utils.spectral_norm(create_linear())
    backbone(torch.ones(2, 1))
    assert np.isfinite(train_and_score("ridge", backbone))


def test_active_weight_constraint_holds_when_tracing_is_requested(capsys):
    layer = create_linear(1, MaxNormLinear)
    layer.limit = 0.1
    expected = train_and_score("ridge", layer, **{"train.compile": False})
    assert train_and_score("ridge", layer, **{"train.compile": True}) == pytest.approx(expected)
    assert "changes its weights" in capsys.readouterr().err


def update_running_mean(layer, x):
    output = x - layer.mean
    layer.mean.lerp_(x.detach().mean(0), 0.5)
    return output.clone()


def test_moving_average_is_updated_in_training_alone():
    options = QUICK | {
        "learner.backbone": create_backbone(create_buffered(update_running_mean, "mean", torch.zeros(WIDTH)))
    }
    learner = ts.Trainer("sinusoid", "ridge", options).learner
    learner.eval().embed(torch.ones(3, 1))
    assert not learner.encoder[1].mean.any()
    learner.train().embed(torch.ones(3, 1))
    assert learner.encoder[1].mean.any()


def replace_parameter(layer, x):
    layer.scale = nn.Parameter(layer.scale.clamp(max=2))
    return x * layer.scale


@pytest.mark.parametrize(
    ("create_layer", "message"),
    [
        (
            lambda: create_buffered(update_running_mean, "mean", torch.zeros(WIDTH)),
            "layer '1' .* updates its buffer 'mean'",
        ),
        (lambda: Apply(replace_parameter, scale=nn.Parameter(torch.ones(1))), "layer '1' .* replaces its parameter"),
        (lambda: Apply(lambda layer, x: (x, x) if layer.training else x), "layer '1' .* returned no single tensor"),
        (lambda: nn.LSTM(WIDTH, WIDTH), r"layer '1' \(LSTM\) returned no single tensor"),
    ],
)
def test_unrepairable_layer_is_refused_by_name(create_layer, message):
    with pytest.raises(ts.UsageError, match=message):
        create_trainer("maml", create_backbone(create_layer()))


def test_ambiguous_tuple_is_refused():
    with pytest.raises(ts.UsageError, match=r"several tensors.*0: \[2, 1\], 1: \[2, 2\]"):
        create_trainer("ridge", Apply(lambda _, x: (x, x.repeat(1, 2))))


def create_tanh(compute_gradient):
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            context.slope = 1 - x.tanh() ** 2
            return x.tanh()

        backward = staticmethod(compute_gradient)

    return Apply(lambda _, x: Tanh.apply(x))


def compute_exact_gradient(context, gradient):
    return gradient * (1 - context.saved_tensors[0].tanh() ** 2)


INEXACT_GRADIENTS = {
    "once_differentiable": once_differentiable(compute_exact_gradient),
    "stored intermediate": lambda context, gradient: gradient * context.slope,
    "numpy": lambda context, gradient: torch.from_numpy(gradient.numpy() * context.slope.numpy()),
    "detached": lambda context, gradient: compute_exact_gradient(context, gradient.detach()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", INEXACT_GRADIENTS)
def test_inexact_second_derivative_is_refused_only_where_it_is_needed(name):
    backbone = create_backbone(create_tanh(INEXACT_GRADIENTS[name]))
    with pytest.raises(ts.UsageError, match=r"layer '1' \(Apply\) .*learner\.first_order=true"):
        create_trainer("maml", backbone)
    for learner in ("fomaml", "anil"):
        assert np.isfinite(create_trainer(learner, backbone).step())


def test_exact_custom_function_trains_as_the_built_in_one():
    expected = train_and_score("maml", create_backbone(nn.Tanh()))
    assert train_and_score("maml", create_backbone(create_tanh(compute_exact_gradient))) == pytest.approx(
        expected, rel=1e-4
    )


def test_torch_operation_without_second_derivative_is_refused_by_name():
    def sum_rows(_, x):
        return functional.embedding_bag(torch.arange(len(x))[:, None], x)

    with pytest.raises(ts.UsageError, match=r"layer '1' \(Apply\) cannot be differentiated twice"):
        create_trainer("maml", create_backbone(Apply(sum_rows)))


def test_trpo_requires_second_derivative():
    backbone = create_backbone(create_tanh(INEXACT_GRADIENTS["once_differentiable"]), input_count=2)
    with pytest.raises(ts.UsageError, match=r"layer '1' .*train\.update=ppo"):
        ts.Trainer("navigation", "fomaml", {"learner.backbone": backbone, "train.update": "trpo"})


def test_probe_changes_no_weight_buffer_or_generator():
    layers = nn.BatchNorm1d(WIDTH), nn.Dropout(), create_buffered(update_running_mean, "mean", torch.zeros(WIDTH))
    backbone = create_backbone(*layers)
    states = torch.get_rng_state(), np.random.get_state()[1], random.getstate()
    network, _ = encoders.create_encoder(ts.spaces.values(1), backbone)
    assert_close(network.state_dict(), backbone.state_dict(), atol=0, rtol=0)
    np.testing.assert_equal((torch.get_rng_state().numpy(), np.random.get_state()[1], random.getstate()), states)


def test_lazy_and_sequence_first_layers_need_no_repair():
    def encode_sequence(layer, x):
        return layer.encoder(x.unflatten(1, (2, -1)).transpose(0, 1)).mean(0)

    encoder = nn.TransformerEncoderLayer(WIDTH // 2, 2, WIDTH)
    backbone = nn.Sequential(nn.LazyLinear(WIDTH), nn.BatchNorm1d(WIDTH), Apply(encode_sequence, encoder=encoder))
    trainer = create_trainer("ridge", backbone)
    assert np.isfinite(trainer.step())
    assert "forward" not in vars(trainer.learner.encoder)


def test_built_in_backbone_is_not_probed():
    assert not get_profiles(ts.learner("maml", ts.family("glyphs")))


class HookedFeatures(nn.Module):
    """Reads its features from a forward hook, through closures over itself, and holds an uncopyable lock."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()
        self.body = create_backbone()
        self.outputs = outputs = {}
        self.body.register_forward_hook(lambda layer, inputs, output: outputs.update(body=output))
        self.run_body = lambda x: self.body(x)

    def forward(self, x):
        self.run_body(x)
        return self.outputs["body"]


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["ridge", "maml"])
def test_closures_of_copied_backbone_refer_to_the_copy(learner):
    expected = train_and_score(learner, create_backbone())
    assert train_and_score(learner, HookedFeatures()) == pytest.approx(expected, rel=1e-4)


def test_check_accepts_declared_transductive_backbone():
    options = {"backbone": create_backbone(MIXING_LAYERS["centring"](), input_count=4), "transductive": True}
    assert ts.check_learner("protonet", [ts.family((INPUTS, LABELS))], options)
