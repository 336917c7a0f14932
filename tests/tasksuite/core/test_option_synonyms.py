import re

import pytest

import tasksuite as ts
from tasksuite.core.option_synonyms import SYNONYMS
from tasksuite.options import as_dict
from tasksuite.runs import factory
from tasksuite.training.recipe import Recipe
from tasksuite.wrappers.options import WrapperOptions


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("train.gae_lambda", "train.smoothing"),
        ("train.meta_batch_size", "train.tasks"),
        ("learner.gae_lambda", "learner.smoothing"),
        ("train.inner_lr", "learner.inner_lr"),
        ("learner.lr", "train.lr"),
        ("family.k_shot", "family.shots"),
        ("train.weight_dekay", "train.weight_decay"),
    ],
)
def test_unknown_option_names_real_key(key, expected):
    with pytest.raises(ts.UsageError, match=re.escape(f"{key!r}. Did you mean {expected!r}?")):
        ts.Trainer("line", "maml", {key: 1})


def test_unknown_swept_option_names_real_key(tmp_path):
    with pytest.raises(ts.UsageError, match=r"Did you mean 'sweep\.train\.tasks'"):
        ts.compare("line", "maml", tmp_path, sweep={"train.meta_batch_size": [2, 4]})


def test_synonyms_belong_to_existing_options():
    options = {
        "train": as_dict(Recipe()),
        "learner": as_dict(factory.resolve_learner_class("meta-lstm").Options()),
        "family": as_dict(ts.family("glyphs")) | as_dict(WrapperOptions()),
    }
    assert SYNONYMS.keys() <= {f"{group}.{name}" for group, names in options.items() for name in names}
