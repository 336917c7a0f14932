"""The batches of training steps, and the device on which they are sampled."""

import pytest
import torch
from torch.testing import assert_close

import tasksuite as ts
from tasksuite.core.torch_compat import tree_leaves
from tasksuite.families.curves import Line
from tasksuite.training.batch_source import supports_device_sampling


def create_batch_source(family, options=None):
    return ts.Trainer(family, "maml", options).strategies[0].batch_source


@pytest.fixture(scope="module")
def rounds_of_two_seeds():
    options = {"train.shots": "1:3", "train.tasks": 4}
    sources = [create_batch_source("line", options | {"train.seed": seed}) for seed in (0, 1)]
    return [source.get_batch(step).rounds[0] for source in sources for step in range(300)]


def test_no_task_repeats_across_steps_or_seeds(rounds_of_two_seeds):
    query_inputs = torch.cat([round_.query.x for round_ in rounds_of_two_seeds])
    assert len(query_inputs.unique(dim=0)) == 2400


def test_steps_visit_every_size_equally(rounds_of_two_seeds):
    shots = torch.tensor([round_.support.x.shape[1] for round_ in rounds_of_two_seeds])
    assert shots.bincount().tolist() == [0, 200, 200, 200]


def test_batch_does_not_depend_on_previous_requests():
    options = {"train.shots": "1:3", "train.tasks": 4}
    source = create_batch_source("line", options)
    source.get_batch(1000)
    assert_close(source.get_batch(7), create_batch_source("line", options).get_batch(7), atol=0, rtol=0)


def test_batch_tensors_are_its_pytree_leaves():
    batch = create_batch_source("glyphs").get_batch(0)
    assert_close(batch.get_tensors(), tree_leaves(batch))


def test_user_subclass_does_not_inherit_device_sampling():
    class UserLine(Line):
        pass

    assert supports_device_sampling(Line())
    assert not supports_device_sampling(UserLine())


def test_user_subclass_can_declare_device_sampling():
    class UserLine(Line):
        supports_device_sampling = True

    assert supports_device_sampling(UserLine())
