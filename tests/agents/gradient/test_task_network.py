"""MAML on users' networks. Every network here takes `item step 3`, or `item step` if its inputs are tokens."""

from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tasksuite as ts
from tasksuite import spaces
from tasksuite.agents.gradient.kernels import UnfusedKernelMode
from tasksuite.core.torch_compat import BatchNormBase
from tasksuite.protocol.runner import compute_training_loss, map_tensors
from tasksuite.training import compiler

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:LSTM with projections")
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU."))
SEQUENCE_LENGTH = 4
VOCABULARY_SIZE = 6


@dataclass(frozen=True)
class Sequences(ts.Family):
    shots: int = 5
    queries: int = 3
    tokens: bool = False
    classes: bool = False

    @property
    def spec(self):
        token_space = Box(0, VOCABULARY_SIZE - 1, (SEQUENCE_LENGTH,), np.int64)
        inputs = token_space if self.tokens else Box(-1, 1, (SEQUENCE_LENGTH, 3))
        return ts.Spec(inputs=inputs, targets=spaces.Choice() if self.classes else spaces.values(1))

    def episodes(self, split, indices):
        task_stream, data_stream = self.streams(split, indices)
        x = data_stream.each(self.queries + self.shots).each(SEQUENCE_LENGTH).each(3).uniform(-1, 1).float()
        y = task_stream.uniform(-2, 2).float()[:, None, None] * x[:, :, 0, :1]
        if self.tokens:
            x = ((x[..., 0] + 1) * VOCABULARY_SIZE / 2).long()
        if self.classes:
            y = (y[..., 0] > 0).long()
        count = self.queries
        return ts.Round.labelled(x[:, count:], y[:, count:], x[:, :count], y[:, :count], 2 if self.classes else 0)


class FunctionModule(nn.Module):
    """`function(x, *layers)` as a module."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class NormWithActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


class ManualNorm(nn.BatchNorm1d):
    def forward(self, x):
        return x - x.mean(0)


def prepend_linear(*layers):
    return nn.Sequential(nn.Linear(3, 4), *layers)


def create_tied_network():
    network = prepend_linear(nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    network[4].weight = network[2].weight
    return network


def create_network_with_reused_layers():
    linear = nn.Linear(4, 4)
    norm = nn.BatchNorm1d(SEQUENCE_LENGTH)
    return prepend_linear(linear, norm, nn.Tanh(), nn.Sequential(linear, norm))


def create_partly_frozen_network():
    trunk = prepend_linear(nn.BatchNorm1d(SEQUENCE_LENGTH), nn.Dropout(0.2)).requires_grad_(False)
    return FunctionModule(lambda x, trunk, top, unused: top(trunk(x)).tanh(), trunk, nn.Linear(4, 4), nn.Linear(2, 2))


def run_stacked_cells(x, lstm, gru, tanh_cell, relu_cell):
    lstm_state = gru_state = tanh_state = relu_state = None
    for step in x.unbind(1):
        lstm_state = lstm(step, lstm_state)
        gru_state = gru(lstm_state[0], gru_state)
        tanh_state = tanh_cell(gru_state, tanh_state)
        relu_state = relu_cell(tanh_state, relu_state)
    return tanh_state + relu_state


def run_gru_from_learned_state(x, linear, gru):
    return gru(x.transpose(0, 1), linear(x[:, 0])[None])[1][0]


def run_packed_lstm(x, lstm):
    lengths = (x[..., 0] > 0).sum(1).clamp(min=1).cpu()
    output, (_, cell) = lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(output, batch_first=True)[0].sum(1) + torch.cat(list(cell), 1)


def apply_causal_attention(x, linear):
    return functional.scaled_dot_product_attention(*linear(x)[:, None].chunk(3, -1), is_causal=True)


def apply_standardised_weights(x, linear):
    return functional.linear(x, functional.batch_norm(linear.weight[None], None, None, training=True)[0]).tanh()


def apply_data_dependent_branch(x, first, second):
    hidden = first(x).tanh()
    return second(hidden) if hidden.max() < 2 else hidden


def apply_in_place_addition(x, linear):
    modified = linear(x)
    unmodified = linear(x)
    modified += 1
    return (modified * unmodified).tanh()


def create_transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True)
    return prepend_linear(nn.TransformerEncoder(layer, 1))


def create_bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=VOCABULARY_SIZE, initializer_range=0.5, **sizes))
    model.embeddings.word_embeddings.padding_idx = None  # Its row has an effect, but by design no gradient.
    return FunctionModule(lambda x, model: model(x, attention_mask=x < VOCABULARY_SIZE - 1).last_hidden_state, model)


def select_first_output(layer):
    return FunctionModule(lambda x, layer: layer(x)[0], layer)


FUSED_NETWORKS = {
    "lstm": lambda: select_first_output(nn.LSTM(3, 4, 2, batch_first=True, dropout=0.2)),
    "projected lstm": lambda: select_first_output(
        nn.LSTM(3, 4, bias=False, batch_first=True, bidirectional=True, proj_size=2)
    ),
    "gru": lambda: FunctionModule(run_gru_from_learned_state, nn.Linear(3, 4), nn.GRU(3, 4)),
    "rnn": lambda: select_first_output(nn.RNN(3, 4, batch_first=True)),
    "cells": lambda: FunctionModule(
        run_stacked_cells,
        nn.LSTMCell(3, 4),
        nn.GRUCell(4, 4),
        nn.RNNCell(4, 4, False),
        nn.RNNCell(4, 4, nonlinearity="relu"),
    ),
    "packed": lambda: FunctionModule(run_packed_lstm, nn.LSTM(3, 2, bidirectional=True)),
    "transformer": create_transformer,
    "multihead": lambda: prepend_linear(
        FunctionModule(lambda x, layer: layer(x, x, x)[0], nn.MultiheadAttention(4, 2, batch_first=True))
    ),
    "attention": lambda: FunctionModule(apply_causal_attention, nn.Linear(3, 24)),
}
NETWORKS = FUSED_NETWORKS | {
    "frozen": create_partly_frozen_network,
    "parameterless": nn.Tanh,
    "tied": create_tied_network,
    "reused layers": create_network_with_reused_layers,
    "batch norm": lambda: nn.BatchNorm1d(SEQUENCE_LENGTH),
    "stateless batch norm": lambda: prepend_linear(
        nn.Unflatten(2, (2, 2)), nn.BatchNorm2d(SEQUENCE_LENGTH, affine=False, track_running_stats=False), nn.Tanh()
    ),
    "batch norm subclass": lambda: prepend_linear(NormWithActivation(SEQUENCE_LENGTH)),
    "layer norm": lambda: prepend_linear(nn.LayerNorm(4), nn.Tanh()),
    "group norm": lambda: prepend_linear(nn.GroupNorm(2, SEQUENCE_LENGTH), nn.Tanh()),
    "instance norm": lambda: prepend_linear(nn.InstanceNorm1d(SEQUENCE_LENGTH, affine=True), nn.Tanh()),
    "rms norm": lambda: prepend_linear(nn.RMSNorm(4), nn.Tanh()),
    "standardised weights": lambda: FunctionModule(apply_standardised_weights, nn.Linear(3, 4)),
    "weight norm": lambda: nn.Sequential(parametrizations.weight_norm(nn.Linear(3, 4)), nn.Tanh()),
    "embedding": lambda: nn.Sequential(nn.Embedding(VOCABULARY_SIZE, 4, sparse=True), nn.Tanh()),
    "hard sigmoid": lambda: prepend_linear(nn.Hardsigmoid(inplace=True)),
    "branching": lambda: FunctionModule(apply_data_dependent_branch, nn.Linear(3, 4), nn.Linear(4, 4)),
    "bert": create_bert,
}
LOOPED_NETWORKS = {"packed", "branching", "bert"}


@pytest.fixture(autouse=True)
def seed_torch():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def create_family(network_name):
    return Sequences(tokens=network_name in ("embedding", "bert"))


def sample_float64_episode(family, device="cpu"):
    episode = family.episodes("train", range(2))
    return map_tensors(lambda tensor: (tensor.double() if tensor.is_floating_point() else tensor).to(device), episode)


def create_learner(network, family, name="maml", **options):
    return ts.learner(name, family, {"backbone": network, "inner_steps": 2, "inner_lr": 0.02, **options}).double()


def create_trainer(network, family):
    return ts.Trainer(family, "maml", {"learner.backbone": network, "train.tasks": 2, "train.device": "cpu"})


def list_trainable_parameters(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def compute_loss(learner, episode):
    torch.manual_seed(0)  # Every call gets the same dropout masks.
    return compute_training_loss(learner, [episode], torch.arange(2, device=episode.query.x.device))


def compute_meta_gradient(learner, episode):
    loss = compute_loss(learner, episode)
    return torch.autograd.grad(loss, list_trainable_parameters(learner), materialize_grads=True)


def assert_exact_meta_gradient(network_name, device):
    family = create_family(network_name)
    network = NETWORKS[network_name]()
    learner = create_learner(network, family).to(device)
    episode = sample_float64_episode(family, device)
    parameters = list_trainable_parameters(learner)
    directions = [torch.randn_like(parameter) for parameter in parameters]
    first_order_learner = create_learner(network, family, "fomaml").to(device)

    def compute_directional_derivative(learner):
        pairs = zip(compute_meta_gradient(learner, episode), directions, strict=True)
        return sum((gradient * direction).sum() for gradient, direction in pairs).item()

    second_order = compute_directional_derivative(learner)
    first_order = compute_directional_derivative(first_order_learner)
    losses = []
    with torch.no_grad():
        for step_size in (1e-6, -2e-6):
            for parameter, direction in zip(parameters, directions, strict=True):
                parameter.add_(direction, alpha=step_size)
            losses.append(compute_loss(learner, episode).item())
    assert second_order == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-6)
    assert first_order != pytest.approx(second_order, rel=1e-4)
    if network_name != "bert":  # Some releases of BERT do not branch.
        assert learner.network.mapper.uses_loop == (network_name in LOOPED_NETWORKS)


@pytest.mark.slow
@pytest.mark.parametrize("network_name", NETWORKS)
def test_meta_gradient_is_second_order_and_matches_finite_difference(network_name):
    assert_exact_meta_gradient(network_name, "cpu")


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("network_name", FUSED_NETWORKS)
def test_meta_gradient_matches_finite_difference_on_gpu(network_name, device):
    assert_exact_meta_gradient(network_name, device)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("network_name", FUSED_NETWORKS)
def test_float32_kernels_agree_with_float64_in_evaluation_mode(network_name, device):
    learner = create_learner(FUSED_NETWORKS[network_name](), Sequences()).to(device).eval()
    episode = sample_float64_episode(Sequences(), device)
    expected_gradient = compute_meta_gradient(learner, episode)
    expected_loss = compute_loss(learner, episode)
    episode = map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, episode)
    learner.float()
    assert_close(compute_meta_gradient(learner, episode), expected_gradient, check_dtype=False, atol=1e-4, rtol=1e-3)
    with torch.no_grad():
        assert_close(compute_loss(learner, episode), expected_loss.float())


@pytest.mark.slow
@pytest.mark.parametrize("network_name", NETWORKS)
def test_adaptation_equals_sgd_on_stock_module(network_name):
    family = create_family(network_name)
    network = NETWORKS[network_name]().double()
    has_batch_norm = any(isinstance(layer, BatchNormBase) for layer in network.modules()) and network_name != "frozen"
    learner = create_learner(deepcopy(network).float(), family, transductive=has_batch_norm).eval()
    episode = sample_float64_episode(family)
    reference = nn.Sequential(network, nn.Flatten(), deepcopy(learner.network.head.out)).eval()
    for layer in reference.modules():
        if isinstance(layer, nn.BatchNorm1d) and layer.weight.requires_grad:
            layer.train()
    optimizer = torch.optim.SGD(list_trainable_parameters(reference), lr=0.02)
    for _ in range(2):
        optimizer.zero_grad()
        functional.mse_loss(reference(episode.support.x[1]), episode.support.y[1]).backward()
        optimizer.step()
    with torch.no_grad():
        assert_close(ts.play(learner, episode).predictions[0].point()[1], reference(episode.query.x[1]))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("layout", ["batched", "packed", "unbatched"])
@pytest.mark.parametrize(
    ("layer_class", "options"),
    [(nn.LSTM, {}), (nn.LSTM, {"proj_size": 2}), (nn.GRU, {"bias": False}), (nn.RNN, {"nonlinearity": "relu"})],
)
def test_unfused_recurrent_layer_gives_stock_outputs_and_states(layer_class, options, layout, device):
    layer = layer_class(3, 4, 2, bidirectional=True, **options).to(device, torch.float64)
    x = torch.randn(5, 3, 3).to(device, torch.float64)
    x = {"batched": x, "packed": pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False), "unbatched": x[:, 0]}[layout]
    initial_state = layer(x)[1]
    with UnfusedKernelMode():
        actual = layer(x, initial_state)
    assert_close(actual, layer(x, initial_state))


@pytest.mark.slow
@pytest.mark.parametrize("network_name", [*FUSED_NETWORKS, "embedding", "batch norm"])
def test_evaluation_with_fused_kernels_gives_the_same_predictions(network_name):
    family = create_family(network_name)
    learner = create_learner(NETWORKS[network_name](), family).eval()
    episode = sample_float64_episode(family)
    predictions = []
    for is_large in (False, True):
        learner.network.is_large = is_large
        with torch.no_grad():
            predictions.append(ts.play(learner, episode).predictions)
    assert_close(*predictions)


@pytest.mark.parametrize("name", ["maml", "fomaml"])
@pytest.mark.parametrize("has_classes", [False, True], ids=["padded embedding", "zero head"])
def test_loop_over_tasks_equals_vmap(name, has_classes):
    family = Sequences(classes=has_classes, tokens=not has_classes)
    if has_classes:
        network = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(SEQUENCE_LENGTH), nn.Tanh())
    else:
        network = nn.Sequential(nn.Embedding(VOCABULARY_SIZE, 4, padding_idx=2), nn.Tanh())
    learner = create_learner(network, family, name, inner_steps=3)
    episode = sample_float64_episode(family)
    expected = compute_meta_gradient(learner, episode)
    assert not learner.network.mapper.uses_loop
    learner.network.mapper.uses_loop = True
    assert_close(compute_meta_gradient(learner, episode), expected)


def test_network_error_is_not_attributed_to_vmap():
    learner = create_learner(FunctionModule(lambda x: x if len(x) <= 3 else x.view(7, 11)), Sequences())
    with pytest.raises(RuntimeError, match=r"shape '\[7, 11\]' is invalid for input of size 60") as error:
        compute_loss(learner, sample_float64_episode(Sequences()))
    assert error.value.__context__ is None
    assert not learner.network.mapper.uses_loop


def test_out_of_range_token_does_not_read_the_next_task_table():
    family = Sequences(tokens=True)
    learner = create_learner(nn.Embedding(VOCABULARY_SIZE, 4), family)
    episode = sample_float64_episode(family)
    episode.query.x[0, 0, 0] = VOCABULARY_SIZE
    with pytest.raises(IndexError):
        compute_loss(learner, episode)


@pytest.mark.slow
@pytest.mark.parametrize(
    "network_name", ["lstm", "transformer", "reused layers", "batch norm", "batch norm subclass", "frozen", "packed"]
)
def test_learner_passes_the_checks(network_name):
    assert ts.check_learner("maml", [Sequences()], {"backbone": NETWORKS[network_name]()})


@pytest.mark.slow
@pytest.mark.parametrize("network_name", ["tied", "reused layers", "frozen", "rnn", "branching"])
def test_resumed_run_equals_uninterrupted_run_and_loads(network_name, tmp_path, monkeypatch):
    network = nn.Sequential(nn.Dropout(0.1), NETWORKS[network_name](), nn.Flatten())
    backbone_option = {"learner.backbone": network}
    options = {"train.tasks": 2, "train.validate_every": 2, "train.val_episodes": 2, "train.device": "cpu"}
    original_step = ts.Trainer.step

    def train_run(run_name):
        return ts.train(
            Sequences(), "maml", tmp_path / run_name, steps=4, options=options | backbone_option, progress=False
        )

    expected = train_run("uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ts.Trainer, "step", lambda trainer: original_step(trainer) if trainer.steps < 3 else 1 / 0)
        train_run("resumed")
    assert train_run("resumed").log == expected.log
    loaded = ts.load(tmp_path / "resumed", __file__, backbone_option).learner
    assert_close(loaded.state_dict(), expected.learner.state_dict(), atol=0, rtol=0)
    for learner in (expected.learner, loaded):
        parameters = dict(learner.network.encoder.named_parameters())
        assert parameters.keys() == dict(network.named_parameters()).keys()
        assert all(type(parameter) is nn.Parameter for parameter in parameters.values())
    if network_name == "frozen":
        assert_close(
            loaded.network.encoder[1].layers[0].state_dict(), network[1].layers[0].state_dict(), atol=0, rtol=0
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network_name", "requested_mode", "expected_mode"),
    [
        ("reused layers", "traced", "traced"),
        ("gru", "traced", "traced"),
        ("attention", "compiled", "compiled"),
        ("branching", "traced", "eager"),
        ("in-place", "compiled", "compiled"),
    ],
)
def test_every_mode_gives_the_eager_gradient(network_name, requested_mode, expected_mode, capsys, monkeypatch):
    # Inductor is slow, so the test runs the graph that it would receive.
    monkeypatch.setattr(compiler, "_compile_with_inductor", lambda graph, example: graph.forward)
    networks = NETWORKS | {"in-place": lambda: FunctionModule(apply_in_place_addition, nn.Linear(3, 4))}
    trainer = create_trainer(networks[network_name](), Sequences())
    strategy = trainer.strategies[0]
    trainer.mode = requested_mode
    gradient = strategy.gradient_function(strategy.batch_source.get_batch(0))
    assert trainer.mode == expected_mode
    assert bool(capsys.readouterr().err) == (requested_mode != expected_mode)
    trainer.mode = "eager"
    assert_close(gradient, strategy.gradient_function(strategy.batch_source.get_batch(0)), atol=1e-5, rtol=1e-4)


def get_backend_flags():
    backends = torch.backends
    return [
        backends.cuda.flash_sdp_enabled(),
        backends.cuda.mem_efficient_sdp_enabled(),
        backends.cuda.cudnn_sdp_enabled(),
        backends.cudnn.enabled,
        backends.mkldnn.enabled,
        backends.mha.get_fastpath_enabled(),
    ]


def test_backend_flags_are_restored_even_after_an_error():
    initial_flags = get_backend_flags()
    x = torch.zeros(1, 2, 3)
    create_trainer(create_transformer(), Sequences()).step()
    with pytest.raises(RuntimeError), UnfusedKernelMode():
        functional.scaled_dot_product_attention(x, x.mT, x)
    assert get_backend_flags() == initial_flags
    assert not torch.overrides.has_torch_function([x])


def test_timm_batch_norm_keeps_its_activation():
    timm_layer = pytest.importorskip("timm.layers").BatchNormAct2d(SEQUENCE_LENGTH)
    family = Sequences()
    actual, expected = (
        compute_meta_gradient(
            create_learner(nn.Sequential(nn.Unflatten(2, (3, 1)), *layers), family), sample_float64_episode(family)
        )
        for layers in ([timm_layer], [nn.BatchNorm2d(SEQUENCE_LENGTH), nn.ReLU()])
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("name", ["maml", "fomaml"])
def test_frozen_backbone_with_zero_head_is_evaluated_but_not_trained(name):
    family = Sequences(classes=True)
    network = nn.Linear(3, 4).requires_grad_(False)
    assert ts.evaluate(ts.learner(name, family, {"backbone": network}), family, episodes=2)
    with pytest.raises(ts.UsageError, match="nothing to train"):
        ts.Trainer(family, name, {"learner.backbone": network})
    network.unused = nn.Linear(2, 2)
    with pytest.raises(ts.UsageError, match="no trainable weight"):
        ts.Trainer(family, name, {"learner.backbone": network}).step()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_network", "message"),
    [
        (
            lambda: FunctionModule(lambda x, norm: norm(x.flatten(0, 1)).view_as(x), nn.BatchNorm1d(3)),
            "items on the first axis",
        ),
        (lambda: ManualNorm(SEQUENCE_LENGTH), "ManualNorm (is a batch norm that does not call|mixes them)"),
        (lambda: parametrizations.spectral_norm(nn.Linear(3, 4)), "spectral norm"),
        (lambda: nn.utils.spectral_norm(nn.Linear(3, 4)), "spectral norm"),
        (lambda: FunctionModule(lambda x, table: table(x.long().abs()), nn.Embedding(2, 2, max_norm=1)), "max_norm"),
        (
            lambda: FunctionModule(lambda x, layer: checkpoint(layer, x, use_reentrant=False), nn.Linear(3, 4)),
            "activation checkpointing",
        ),
    ],
)
def test_unsupported_layer_is_refused(create_network, message):
    with pytest.raises((ts.UsageError, RuntimeError), match=message):
        create_trainer(create_network(), Sequences()).step()
