"""The `train` options, and the lookup of their defaults for a learner and a family in `recipes.toml`."""

import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cache
from importlib.resources import files
from inspect import get_annotations
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from gymnasium.spaces import Box
from pydantic import BeforeValidator, Field

from tasksuite.core import registry
from tasksuite.core.inheritance import find_built_in_base, is_built_in
from tasksuite.options import Count, Fraction, Natural, NonNegative, Positive, parse_sizes, replace_options
from tasksuite.protocol import Family, Spec, get_base_family, is_online
from tasksuite.runs import factory
from tasksuite.runs.factory import LearnerArgument
from tasksuite.spaces import Choice, Scaled, Text, is_generative, is_image, values
from tasksuite.training.torch_optim import normalize_optimizer, normalize_schedule
from tasksuite.wrappers.chain import get_family_options

_MIN_CONVOLUTION_SIZE = 16  # The smallest image height and width that the convolutional backbones accept.


def _parse_optional_sizes(value: Any) -> tuple[int, ...]:
    return () if value in ((), []) else parse_sizes(value)


def _resolve_path(path: Any) -> str:
    return str(Path(path).expanduser().resolve())


SizeList = Annotated[tuple[int, ...], BeforeValidator(_parse_optional_sizes)]


@dataclass(frozen=True)
class Recipe:
    """The options of meta-training. The key of each field is `train.FIELD`.

    `recipes.toml` overrides these defaults for each learner and kind of family.
    """

    steps: Count = 2000
    """The number of training steps (outer-loop iterations)."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The seed of the initial weights, the training episodes and dropout. It never affects test episodes."""
    tasks: Count = 32
    """The meta-batch size: the number of tasks in a step."""

    ways: SizeList = ()
    """The ways of training episodes; by default, the family's. Steps cycle through all pairs of `ways` and `shots`."""
    shots: SizeList = ()
    """The shots of training episodes, as one number or several; by default, the family's."""
    queries: Count | None = None
    """The value of `family.queries` in training; by default, the family's."""
    pool: Natural = 0
    """If positive, each step samples this many classes, augments and embeds their items once, and samples all its
    tasks from them."""
    augment: bool = True
    """Whether to apply the family's data augmentation to the items of `train.pool`, or to a non-episodic minibatch."""

    update: Literal["ppo", "trpo"] = "ppo"
    """With rewards, the policy optimization algorithm. Each step plays its tasks and then learns from those trials.
    The recipes choose `trpo` for `maml` with adaptation rollouts; the sequence learners reject it. A mixture instead
    takes one plain policy-gradient update in each step."""
    epochs: Count = 2
    """The number of PPO's passes over a step's trials."""
    minibatches: Count = 4
    """The number of PPO's minibatches, and so of optimizer updates, in each epoch."""
    ratio_clip: Positive = 0.2
    """PPO's clip range (epsilon): the limit on how far an action's probability ratio may move from 1."""
    kl: Positive = 0.01
    """TRPO's limit on the mean KL divergence between the old and the new policy. TRPO uses no optimizer and no `lr`."""
    discount: Fraction = 0.99
    """The discount factor (gamma) of the outer objective."""
    smoothing: Fraction = 0.9
    """GAE lambda: the bias-variance parameter of generalized advantage estimation in the outer objective."""
    entropy: NonNegative = 0.0
    """The coefficient of the entropy bonus."""
    fade: Fraction = 1.0
    """Entropy decay: the fraction of `entropy` that is removed, linearly, by the last step."""
    novelty: NonNegative = 0.0
    """The exploration bonus: a reward, in training only, for each observation that is new in its trial. It rises
    from 0 over the first half of the steps."""
    critic: NonNegative = 0.5
    """The value loss coefficient: the weight of the critic's squared error."""
    repeats: Count = 1
    """The number of a step's trials that play the same task, and so provide each other's baseline."""
    practice: NonNegative = 0.0
    """The weight of the rewards of adaptation (pre-update) rollouts, which the score excludes."""
    credit: NonNegative = 1.0
    """The weight of the E-MAML term, which credits adaptation rollouts with the return that follows them."""

    optimiser: Annotated[str | Callable[..., Any], BeforeValidator(normalize_optimizer)] = "adam"
    """The optimizer. `adam` is AdamW, and `muon` is Muon (Jordan et al. 2024) for weight matrices and AdamW for the
    other parameters. It may also be a class of `torch.optim`, as in `SGD(momentum=0.9)`, or a factory."""
    lr: Positive = 1e-3
    """The peak learning rate of the outer loop."""
    schedule: Annotated[str | Callable[..., Any], BeforeValidator(normalize_schedule)] = "linear"
    """The learning rate schedule: `constant`, or `linear` or `cosine`, which warm up over 3% of the steps and then
    decay to zero. It may also be a class of `torch.optim.lr_scheduler`, as in `StepLR(step_size=500)`, or a factory."""
    weight_decay: NonNegative = 0.0
    """The decoupled weight decay of parameters with two or more dimensions, under `adam` and `muon`."""
    clip: Positive = 10.0
    """The maximum gradient norm. A larger gradient is scaled down to it."""

    validate_every: Count | None = None
    """The validation interval in steps; by default, a tenth of `steps` and at least 200."""
    val_episodes: Count = 500
    """The number of episodes in each validation, which uses the training size with the most ways that the
    validation split can fill."""
    select: str | None = None
    """The validation metric that selects the best weights; by default, the family's main metric."""
    early_stopping: Count | None = None
    """Early stopping: the run finishes after this many consecutive validations without an improvement."""
    min_delta: NonNegative = 0.0
    """The margin by which the validation score must improve to count for `early_stopping`."""
    tensorboard: bool = False
    """Whether to write TensorBoard event files to the run's directory. It needs the extra `tensorboard`."""

    start: Annotated[str, BeforeValidator(_resolve_path)] | None = None
    """Warm start: the directory of a run whose backbone initializes this learner's."""
    frozen: bool = False
    """Whether to freeze the backbone that `start` provides."""

    device: str = "auto"
    """The torch device, such as `cpu`, `cuda` or `cuda:1`. `auto` selects CUDA if it is available."""
    compile: bool | Literal["auto"] = "auto"
    """Whether to compile the meta-gradient. `auto` compiles or traces it if the run is long enough to benefit."""
    chunk: Count | None = None
    """The micro-batch size: the tasks in one forward and backward pass. A lower value needs less memory.
    By default, it is as many as fit in the CPU's cache."""
    memory: Positive | None = None
    """The limit in GiB on a step's activations and gradients, met by smaller chunks and activation checkpointing."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The floating-point type in which the learner's `embed`, such as the encoder of `protonet` or of a sequence
    learner, runs during training. `bfloat16` helps only on hardware that supports it, and is rejected with rewards."""


UPDATE_OPTIONS = ("update", "epochs", "minibatches", "ratio_clip", "kl")  # of PPO and TRPO
_ADVANTAGE_OPTIONS = ("discount", "smoothing", "entropy", "fade", "novelty", "critic", "repeats", "practice", "credit")
REWARD_OPTIONS = UPDATE_OPTIONS + _ADVANTAGE_OPTIONS
# The options in which the members of a mixture may differ.
PER_MEMBER_OPTIONS = ("tasks", "ways", "shots", "queries", "pool", "augment", "val_episodes", *_ADVANTAGE_OPTIONS)


@cache
def _load_recipes() -> dict[str, Any]:
    return tomllib.loads(files("tasksuite").joinpath("training/recipes.toml").read_text(encoding="utf-8"))


def _list_reward_sections(family: Family) -> list[str]:
    """List the sections of `recipes.toml` that hold the training defaults of a reinforcement-learning family."""
    inputs = family.spec.inputs
    if is_image(inputs) and min(inputs.shape[1:]) >= _MIN_CONVOLUTION_SIZE:
        sections = ["rewards", "pixels"]
    else:
        sections = ["rewards", "states" if isinstance(inputs, Box) else "tables"]
    if get_family_options(family).get("updates"):
        sections.append("practice")
    return sections


def _list_generation_sections(spec: Spec) -> list[str]:
    """List the sections of `recipes.toml` that hold the training defaults of a generative family."""
    if isinstance(spec.targets, Box):
        return ["generation", "points"]
    declared_section = getattr(spec.targets, "generation_recipe_section", None)
    return ["generation", declared_section] if declared_section else ["generation"]


@dataclass(frozen=True)
class _FinetuneOption:
    """Parses `learner.finetune` before the learner's own options are built."""

    finetune: bool = False


def _list_supervised_sections(spec: Spec, learner_options: Mapping[str, Any]) -> list[str]:
    """List the sections of `recipes.toml` that hold the training defaults of a family with labels."""
    is_pretrained = registry.is_pretrained_name(learner_options.get("backbone"))
    declared_section = getattr(spec.targets, "recipe_section", None)  # Only a `Target` has the attribute.
    if declared_section:
        return [declared_section, f"{declared_section}-pretrained"] if is_pretrained else [declared_section]
    kind = "classes" if isinstance(spec.targets, Choice) else "values"
    if is_pretrained:
        option = replace_options(_FinetuneOption(), {"finetune": learner_options.get("finetune", False)}, "learner")
        return [kind, "features", "finetuned" if option.finetune else "frozen"]
    if kind == "classes" and is_image(spec.inputs):
        return [kind, "images", "colour"] if spec.inputs.shape[0] == 3 else [kind, "images"]
    if isinstance(spec.inputs, Text):
        return [kind, "features", "text"]
    is_curve = spec.inputs == values(1) == spec.targets and not isinstance(spec.targets, Scaled)
    return [kind, "curves" if is_curve else "features"]


def _get_family_section(family: Family) -> str:
    """Return the name of `family` in `recipes.toml`. A user's subclass has that of its built-in base."""
    base_name = registry.get_name("family", find_built_in_base(type(get_base_family(family))))
    return base_name if base_name in registry.TARGETS["family"] else factory.get_family_name(family)


def _list_sections(family: Family, learner_options: Mapping[str, Any], is_mixed: bool) -> list[str]:
    """List the sections of `recipes.toml` that apply to `family`, from the general to the specific."""
    spec = family.spec
    uses_pretrained_recipe = False
    if spec.feedback == "rewards":
        kind_sections = _list_reward_sections(family)
    elif is_generative(spec.inputs, spec.feedback):
        kind_sections = _list_generation_sections(spec)
    else:
        kind_sections = _list_supervised_sections(spec, learner_options)
        uses_pretrained_recipe = registry.is_pretrained_name(learner_options.get("backbone"))
    if is_mixed:
        return [*kind_sections, "mixed", *(f"mixed-{section}" for section in kind_sections)]
    sections = list(kind_sections)
    if not uses_pretrained_recipe:  # A family's own section is tuned for training a backbone from scratch.
        family_section = _get_family_section(family)
        sections.append(family_section)
        if get_family_options(family).get("data"):
            sections.append(f"{family_section}-data")
    if is_online(family):
        sections += [f"online-{section}" for section in kind_sections]
    return sections


def _list_learner_tables(learner: LearnerArgument) -> list[str]:
    """List the tables of `recipes.toml` that apply to `learner`, from the general to the specific."""
    names_by_target = {target: name for name, target in reversed(registry.TARGETS["learner"].items())}
    classes = reversed(factory.resolve_learner_class(learner).__mro__)
    targets = [f"{cls.__module__}:{cls.__qualname__}" for cls in classes]
    inherited_tables = [names_by_target[target] for target in targets if target in names_by_target]
    return list(dict.fromkeys(["any", *inherited_tables, factory.get_learner_name(learner)]))


def _select_inherited_options(learner: LearnerArgument, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recipe's `options` that the learner's class has, except those for which a user declares a default."""
    if not options:
        return {}
    options_class = factory.resolve_learner_class(learner).Options
    factory.validate_dataclass(options_class)
    user_names = {name for cls in options_class.__mro__ if not is_built_in(cls) for name in get_annotations(cls)}
    inherited_names = {field.name for field in fields(options_class)} - user_names
    return {name: value for name, value in options.items() if name in inherited_names}


def get_recipe_defaults(
    family: Family, learner: LearnerArgument, mixed: bool = False, options: Mapping[str, Any] | None = None
) -> dict[str, dict[str, Any]]:
    """Look up the default options of a learner on a family in `recipes.toml`. A subclass inherits those of its bases.

    Args:
        family: The family to train on.
        learner: A registered name, a `file.py:Name`, a class or a resolved learner.
        mixed: Whether `family` is in a mixture of different spaces.
        options: The learner options that the user set, as the backbone selects sections.

    Returns:
        The options of the groups `learner` and `train`.
    """
    defaults: dict[str, dict[str, Any]] = {"learner": {}, "train": {}}
    for section, table in product(_list_sections(family, options or {}, mixed), _list_learner_tables(learner)):
        for group, section_options in _load_recipes().get(table, {}).get(section, {}).items():
            defaults[group].update(section_options)
    defaults["learner"] = _select_inherited_options(learner, defaults["learner"])
    return defaults
