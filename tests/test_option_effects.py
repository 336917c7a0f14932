"""Every option either changes the result or is refused, and never both. A new option is covered automatically."""

import typing
from contextlib import suppress
from dataclasses import fields

import pytest
import torch
from torch.nn.utils import parameters_to_vector

import tasksuite as ts
from tasksuite.core import registry
from tasksuite.core.option_usage import Usage
from tasksuite.core.torch_compat import tree_leaves
from tasksuite.nn.parameters import has_trainable_parameters
from tasksuite.options import as_dict
from tasksuite.protocol import get_base_family
from tasksuite.protocol.runner import embed_items
from tasksuite.runs import factory
from tasksuite.training.objective import compute_training_loss

pytestmark = pytest.mark.slow

# Options whose effect these probes cannot see, or that need a particular value. Other tests cover each.
UNPROBED_TRAIN_OPTIONS = {
    *("validate_every", "val_episodes", "select"),  # validation
    *("early_stopping", "min_delta", "tensorboard"),  # callbacks
    *("start", "frozen", "device"),
    *("compile", "chunk", "memory"),  # the same gradient at another cost
}
UNPROBED_LEARNER_OPTIONS = {
    *("backbone", "finetune", "describer"),
    "anneal_fraction",  # It acts from the second step of a `Trainer`.
    *("test_steps", "head"),  # `None` and `auto` stand for one of the other values
    *("concentration", "clusters", "decay", "free", "neighbours"),  # limits that such small episodes do not reach
}
UNPROBED_FAMILY_OPTIONS = {"draw"}  # A deterministic environment has no data to draw again.
SEEDS = torch.arange(2)


def list_other_values(options, name):
    """List values of the option `name` that differ from its value in `options`."""
    value = getattr(options, name)
    annotation = typing.get_type_hints(type(options))[name]
    if typing.get_origin(annotation) is typing.Literal:
        return [choice for choice in typing.get_args(annotation) if choice != value]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [2 * value or 2]
    if isinstance(value, float):
        return [0.01 * value or 0.5]
    return [0.003, 3] if value is None else [3]


def find_misdeclared_options(options, names, measure_effect):
    """Return the options that are ignored without a refusal, or refused although they have an effect.

    `measure_effect` takes changes to `options`, and returns the resulting tensors and whether the changes are refused.
    """
    expected, _ = measure_effect({})
    errors = []
    for name in names:
        outcomes = []
        for value in list_other_values(options, name):
            with suppress(ts.UsageError):  # The value is invalid here.
                actual, is_refused = measure_effect({name: value})
                has_effect = len(actual) != len(expected) or not all(map(torch.equal, actual, expected, strict=True))
                outcomes.append(has_effect or is_refused)
                if has_effect and is_refused:
                    errors.append(f"{name}={value} is refused, but has an effect")
        if outcomes and not any(outcomes):
            errors.append(f"{name} is ignored")
    return errors


def sample_blobs(rng):
    centre = rng.normal(size=4)
    while True:
        yield centre + rng.normal(size=4)


@pytest.mark.parametrize(
    ("family", "learner", "options"),
    [
        ("line", "maml", {}),
        ("glyphs", "protonet", {"learner.backbone": "mlp", "train.pool": 6}),
        ("glyphs", "pretrain-nearest", {"learner.backbone": "mlp", "learner.max_classes": 2000}),
        ("bandit", "rl2", {"family.shots": 2, "train.lr": 0.1, "train.epochs": 1, "train.minibatches": 2}),
        ("navigation", "maml", {"family.shots": 2, "train.queries": 2, "family.horizon": 2, "train.entropy": 0.1}),
    ],
)
def test_train_options_have_effect_or_are_refused(family, learner, options):
    def build_trainer(changes):
        all_options = {"train.tasks": 4, "train.steps": 4, "train.clip": 0.1} | options
        all_options |= {f"train.{name}": value for name, value in changes.items()}
        return ts.Trainer(family, learner, all_options, check_options=False)

    def measure_effect(changes):
        trainer = build_trainer(changes)
        trainer.step()
        trainer.step()
        is_refused = any(f"train.{name}" in trainer.unused_options for name in changes)
        return [parameters_to_vector(trainer.learner.parameters())], is_refused

    recipe = build_trainer({}).recipe
    names = [field.name for field in fields(recipe) if field.name not in UNPROBED_TRAIN_OPTIONS]
    assert not find_misdeclared_options(recipe, names, measure_effect)


def list_learner_cases():
    classes = {factory.resolve_learner_class(name): name for name in reversed(registry.TARGETS["learner"])}
    families = {
        "values": ts.family("line", shots=2, queries=2),
        "classes": ts.family(sample_blobs, ways=2, shots=2, queries=1, unlabelled=2),
        "points": ts.family("density-2d", shots=2, queries=2),
        "arms": ts.family("bandit", ways=3, shots=8),
    }
    cases = []
    for cls, name in classes.items():
        kinds = [kind for kind, family in families.items() if not cls.objection(family.spec)]
        if fields(cls.Options):
            cases += [pytest.param(cls, families[kind], id=f"{name}-{kind}") for kind in kinds[:2]]
    return cases


@pytest.mark.parametrize(("cls", "family"), list_learner_cases())
def test_learner_options_have_effect_or_are_refused(cls, family):
    small_options = {"width": 16, "inner_steps": 2, "iterations": 3}
    small_options = {name: value for name, value in small_options.items() if name in as_dict(cls.Options())}

    def measure_effect(changes):
        learner = factory.build_learner(cls, family, small_options | changes)
        is_trainable = has_trainable_parameters(learner)
        with torch.no_grad():
            transcript = ts.play(learner.eval(), family.episodes("test", SEEDS), SEEDS)
        tensors = tree_leaves(transcript.predictions)
        if is_trainable:
            learner.train()
            episode = family.episodes("train", SEEDS).with_inputs(lambda x: embed_items(learner, x))
            compute_training_loss(learner, [episode], SEEDS).backward()
            tensors += [parameter.grad for parameter in learner.parameters() if parameter.grad is not None]
        return tensors, bool(factory.inspect_learner(learner, changes, Usage(is_training=is_trainable)))

    options = factory.build_learner(cls, family, small_options).options
    assert not find_misdeclared_options(
        options, sorted(as_dict(options).keys() - UNPROBED_LEARNER_OPTIONS), measure_effect
    )


def find_misdeclared_family_options(family):
    def measure_effect(changes):
        altered_family = factory.build_family(family, **changes)
        altered_family.validate_split("test")
        episodes = altered_family.episodes("test", torch.arange(4))
        transcript = ts.play(ts.learner("random", altered_family), episodes)
        is_refused = bool(factory.inspect_family(altered_family, changes, Usage(is_training=False)))
        return tree_leaves(transcript.rounds), is_refused

    base = get_base_family(family)
    return find_misdeclared_options(base, sorted(as_dict(base).keys() - UNPROBED_FAMILY_OPTIONS), measure_effect)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            (name, {})
            for name in ("sinusoid", "line", "sine-line", "gp", "polynomial", "density-2d", "glyphs", "bandit")
        ),
        *((name, {"horizon": 4, "shots": 2}) for name in ("tabular-mdp", "navigation", "dark-room", "control")),
    ],
)
def test_family_options_have_effect_or_are_refused(name, options):
    assert not find_misdeclared_family_options(ts.family(name, **options))
