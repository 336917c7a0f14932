"""A registered backbone is found within a learner, and keeps its state dict."""

from copy import deepcopy

from torch import nn

from tasksuite.nn.backbone import Backbone, find_backbones, register_backbone


def test_backbone_is_found_in_a_copy_of_its_parent():
    model = nn.Sequential(nn.Sequential(nn.Linear(1, 1)), nn.Linear(1, 1))
    register_backbone(model[0], "linear")
    clone = deepcopy(model)
    assert find_backbones(clone) == [Backbone("linear", clone[0])]


def test_registration_adds_no_state_or_child():
    network = nn.Sequential(nn.Linear(1, 1))
    register_backbone(network, "linear")
    assert len(network) == 1
    assert list(network.state_dict()) == ["0.weight", "0.bias"]
