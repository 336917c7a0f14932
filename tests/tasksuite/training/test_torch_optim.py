"""Optimizers and schedulers of `torch.optim`: their updates, resuming, identity and invalid specifications."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.core import atomic_io
from tasksuite.training.optimizer import create_optimizer
from tasksuite.training.recipe import Recipe

OPTIONS = {"train.validate_every": 2, "train.val_episodes": 4, "train.tasks": 4, "train.lr": 0.003}
OPTIMIZERS = [
    *("Adadelta", "Adafactor", "Adagrad", "Adam(amsgrad=True)", "Adamax", "AdamW(betas=(0.8, 0.9), fused=True)"),
    *("ASGD", "NAdam", "RAdam", "RMSprop(centered=True)", "Rprop", "SGD(momentum=0.9)"),
]


def create_sequential_scheduler(optimizer, total_steps):
    warmup = lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 3)
    return lr_scheduler.SequentialLR(optimizer, [warmup, lr_scheduler.CosineAnnealingLR(optimizer, total_steps)], [3])


class Interrupter(ts.Callback):
    def on_step(self, context, loss):
        if context.step == 5:
            raise KeyboardInterrupt


def test_updates_match_torch():
    model = torch.nn.Linear(3, 2)
    reference_model = deepcopy(model)
    recipe = Recipe(optimiser="SGD(momentum=0.9, weight_decay=0.1)", schedule="constant", lr=0.1)
    optimizer = create_optimizer(model, list(model.parameters()), recipe)
    reference_optimizer = optim.SGD(reference_model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    for step, gradient in enumerate(torch.randn(5, 8, generator=torch.Generator().manual_seed(0))):
        reference_model.weight.grad = gradient[:6].view(2, 3).clone()
        reference_model.bias.grad = gradient[6:].clone()
        reference_optimizer.step()
        optimizer.step(gradient, step)
    assert_close(model.state_dict(), reference_model.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "schedule"),
    [
        *((optimizer, "cosine") for optimizer in OPTIMIZERS),
        ("muon", "MultiStepLR(milestones=[2, 6])"),
        ("adam", "ReduceLROnPlateau(patience=1, threshold=1000)"),
        ("Adam", "OneCycleLR(max_lr=0.01)"),
        ("SGD(momentum=0.5)", "CyclicLR(base_lr=0.001, max_lr=0.01, step_size_up=3)"),
        ("adam", "CosineAnnealingWarmRestarts(T_0=3)"),
        (partial(optim.SGD, momentum=0.5), create_sequential_scheduler),
    ],
)
def test_run_resumes_exactly(optimizer, schedule, tmp_path):
    options = OPTIONS | {"train.optimiser": optimizer, "train.schedule": schedule}
    train_run = partial(ts.train, "line", "cnp", steps=8, options=options)
    with pytest.raises(KeyboardInterrupt):
        train_run(tmp_path / "resumed", callbacks=[Interrupter()])
    paths = [train_run(tmp_path / name).path / "checkpoint.safetensors" for name in ("resumed", "uninterrupted")]
    actual, expected = (atomic_io.load_tensors(path)[0] for path in paths)
    assert_close(actual, expected, atol=0, rtol=0)


def test_equivalent_specifications_are_equal():
    trainer = ts.Trainer("line", "cnp", {"train.optimiser": " SGD(nesterov=True,momentum=.9)"})
    assert trainer.recipe.optimiser == "SGD(momentum=0.9, nesterov=True)"


@pytest.mark.slow
def test_recipe_weight_decay_does_not_apply_to_torch_optimizer():
    assert ts.Trainer("glyphs", "protonet").recipe.weight_decay > 0
    assert ts.Trainer("glyphs", "protonet", {"train.optimiser": "SGD"}).recipe.weight_decay == 0


@pytest.mark.parametrize(
    ("factory", "other_factory"),
    [
        (optim.SGD, optim.Adam),
        (partial(optim.SGD, momentum=0.5), partial(optim.SGD, momentum=0.9)),
        (lambda parameters, lr: optim.SGD(parameters, lr), lambda parameters, lr: optim.SGD(parameters, 2 * lr)),
    ],
)
def test_factory_is_part_of_identity(factory, other_factory, tmp_path):
    ts.train("line", "cnp", tmp_path, steps=1, options={"train.optimiser": factory})
    with pytest.raises(ts.UsageError, match=r"train\.optimiser"):
        ts.train("line", "cnp", tmp_path, steps=1, options={"train.optimiser": other_factory})


def test_run_opens_without_factory_file(tmp_path):
    file = tmp_path / "factories.py"
    file.write_text("import torch\ndef create(parameters, lr):\n    return torch.optim.SGD(parameters, lr)\n")
    ts.train("line", "cnp", tmp_path / "run", steps=1, options={"train.optimiser": f"{file}:create"})
    file.unlink()
    assert ts.evaluate(tmp_path / "run", episodes=2)[0].episodes == 2


def create_unserializable_optimizer(parameters, lr):
    return optim.SGD([{"params": parameters, "callback": print}], lr)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimiser": "sgd"}, "Did you mean 'SGD'"),
        ({"optimiser": 3}, "name of the optimizer"),
        ({"optimiser": "SGD(0.9)"}, "keyword arguments"),
        ({"optimiser": "SGD(momentum=print(1))"}, "Python literals"),
        ({"optimiser": "SGD(momentm=0.9)"}, "Did you mean 'momentum'"),
        ({"optimiser": "SGD(momentum=-1)"}, "Invalid momentum"),
        ({"optimiser": "SGD(lr=0.1)"}, r"Set train\.lr"),
        ({"optimiser": "adam(eps=0.1)"}, "takes no arguments"),
        ({"optimiser": "LBFGS"}, "no closure"),
        ({"optimiser": lambda parameters, lr: None}, "must return a torch Optimizer"),
        ({"optimiser": lambda parameters, lr: optim.SGD(parameters[1:], lr)}, "omits the parameter"),
        ({"optimiser": create_unserializable_optimizer}, "cannot store"),
        ({"optimiser": "SGD", "weight_decay": 0.1}, "weight_decay has no effect"),
        ({"schedule": "StepLR"}, "step_size"),
        ({"schedule": "OneCycleLR(max_lr=0.1)"}, "cycle_momentum"),
        ({"optimiser": "Adam", "schedule": "OneCycleLR(max_lr=0.1, total_steps=5)"}, r"below train\.steps"),
    ],
)
def test_invalid_specification_is_refused_before_writing(options, message, tmp_path):
    options = {f"train.{key}": value for key, value in options.items()}
    with pytest.raises(ts.UsageError, match=message):
        ts.train("line", "cnp", tmp_path / "run", steps=10, options=options)
    assert not (tmp_path / "run").exists()
