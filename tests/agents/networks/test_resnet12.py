"""ResNet-12 has the published size, and trains under ProtoNet and MAML."""

import pytest
import torch

import tasksuite as ts
from tasksuite.agents.networks import resnet12
from tasksuite.agents.networks.encoders import create_encoder
from tasksuite.spaces import images

pytestmark = pytest.mark.slow


@pytest.fixture
def narrow_filters(monkeypatch):
    monkeypatch.setattr(resnet12, "FILTER_COUNTS", (4, 6, 8, 10))


@pytest.mark.parametrize("side", [32, 84])
def test_feature_and_parameter_counts_are_the_published_ones(side):
    network, feature_count = create_encoder(images(3, side), "resnet12")
    assert feature_count == 640
    assert sum(parameter.numel() for parameter in network.parameters()) == 12_424_320


# At the recipe's head_lr, float32 rounding that flips one activation moves a prediction past the checks' tolerance.
@pytest.mark.parametrize(("name", "options"), [("protonet", {}), ("maml", {"head_lr": 0.01, "inner_lr": 0.002})])
def test_learner_passes_the_checks(narrow_filters, name, options):
    assert ts.check_learner(name, on=["glyphs"], options={"backbone": "resnet12", **options})


@pytest.mark.parametrize("name", ["protonet", "maml"])
def test_training_updates_every_parameter(narrow_filters, name):
    options = {"learner.backbone": "resnet12", "train.ways": 3, "train.pool": 3, "train.tasks": 1}
    trainer = ts.Trainer("glyphs", name, options | {"train.compile": False, "train.weight_decay": 0})
    parameters = [parameter for parameter in trainer.learner.parameters() if parameter.requires_grad]
    initial_values = [parameter.detach().clone() for parameter in parameters]
    for _ in range(2):
        trainer.step()
    for initial_value, parameter in zip(initial_values, parameters, strict=True):
        assert parameter.isfinite().all()
        assert not torch.equal(initial_value, parameter)
