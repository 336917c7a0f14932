"""Resolution of names and options into an `ExperimentConfig`."""

from dataclasses import replace
from pathlib import Path

import pytest

import tasksuite as ts
from tasksuite.agents.gradient.maml import MAML
from tasksuite.runs.config import resolve_experiment
from tasksuite.runs.mixture import build_mixture

OPTIONS = {"family.shots": 3, "learner.inner_steps": 2, "train.shots": [1, 2]}


def test_names_are_resolved_to_objects():
    config = resolve_experiment("line", "maml", OPTIONS, code="tasks.py")
    assert config.mixture.members == (ts.family("line", shots=3),)
    assert config.learner.learner_class is MAML
    assert config.code == (Path("tasks.py"),)


def test_equal_arguments_give_equal_hashable_configs():
    assert len({resolve_experiment("line", learner, OPTIONS) for learner in ("maml", MAML)}) == 1


def test_options_cannot_be_modified():
    config = resolve_experiment("line", "maml", OPTIONS)
    config.get_option_groups()["learner"].clear()
    assert config.learner_options == {"inner_steps": 2}
    with pytest.raises(TypeError):
        config.learner_options["inner_steps"] = 1


def test_replaced_mixture_is_validated():
    config = resolve_experiment("glyphs", "protonet")
    with pytest.raises(ts.UsageError, match="protonet cannot run on line"):
        replace(config, mixture=build_mixture("line"))
