"""The `Study` dataclass, and its parsing and validation from the keys of a study file."""

import json
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tasksuite.core.errors import UsageError, create_unknown_name_error
from tasksuite.options import GROUPS, Count, Natural, as_dict, group_options, parse_list, parse_sizes, replace_options
from tasksuite.protocol import Family
from tasksuite.runs.cells import MAX_EPISODES
from tasksuite.runs.mixture import Mixture, build_mixture

MAX_SEEDS = 1000
MAX_LABEL_LENGTH = 100
_TRAINING_ONLY_FAMILY_OPTIONS = ("train_tasks", "train_classes", "labelled", "weights")

Names = Annotated[tuple[str, ...], BeforeValidator(parse_list)]
Grid = Annotated[tuple[int, ...], BeforeValidator(parse_sizes)]
EpisodeCount = Annotated[int, Field(ge=1, le=MAX_EPISODES)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Sweep = dict[str, tuple[Any, ...]]


@dataclass(frozen=True)
class Variant:
    """A family or a learner under a new name, with settings that override the study's."""

    base: Any = None
    """The family or learner that it is based on. By default, the variant's name."""
    ways: Grid | None = None
    """For a family: the numbers of ways to test, in place of the study's."""
    shots: Grid | None = None
    """For a family: the numbers of shots to test, in place of the study's."""
    episodes: EpisodeCount | dict[str, EpisodeCount] | None = None
    """Test episodes per cell, in place of the study's. `episodes.FAMILY` sets a learner's number for one family."""
    steps: Count | None = None
    """Training steps, in place of the study's."""
    options: dict[str, Any] = field(default_factory=dict)
    """`family.KEY`, `learner.KEY` and `train.KEY` options, written directly in the variant's table."""
    sweep: Sweep = field(default_factory=dict)
    """For a learner: options with a list of values each, swept for this learner only."""

    def get_episode_count(self, family_name: str) -> int | None:
        """Return the variant's number of test episodes for a family, or None if it sets none."""
        return self.episodes.get(family_name) if isinstance(self.episodes, dict) else self.episodes


@dataclass(frozen=True)
class Study:
    """The definition of a study. Its fields are the keys of a study file."""

    title: str = ""
    """The title of the report."""
    labels: dict[str, str] = field(default_factory=dict)
    """The text that tables and figures display for a family or a learner, by its name, in a table `[labels]`.
    Labels change no result, cache key or file name."""
    families: Names = ()
    """The families or mixtures to train and test on: names, paths, `file.py:name` references or variants.
    Relative paths start from the study file's directory."""
    learners: Names = ()
    """The learners to compare: names, `file.py:name` references or variants. `all` is every registered learner."""
    test_on: Names = ()
    """Additional families that are used for testing only."""
    transfer: bool = False
    """Whether each run is also tested on the other `families`."""
    seeds: Annotated[int, Field(ge=1, le=MAX_SEEDS)] | Annotated[tuple[Seed, ...], Field(min_length=1)] = 1
    """The number of training runs per configuration, or a list of their seeds."""
    steps: Count | None = None
    """Training steps per run. By default, those of each recipe."""
    split: str = "test"
    """The split from which test episodes are sampled."""
    episodes: EpisodeCount = 1000
    """Test episodes per cell."""
    ways: Grid | None = None
    """The numbers of ways to test, for the families that have ways. Training uses `train.ways`."""
    shots: Grid | None = None
    """The numbers of shots to test, for the families that have shots. Training uses `train.shots`."""
    unlabelled: Grid | None = None
    """The numbers of unlabelled items per class to test. With `distractors`, a second grid for the same runs."""
    distractors: Grid | None = None
    """The numbers of distractor classes to test, in combination with `unlabelled`."""
    adaptation: Annotated[tuple[Natural, ...], BeforeValidator(parse_list)] | None = None
    """The numbers of inner steps on a gradient learner's adaptation curves. By default 0, 1, 2, 4 ... 32, and none
    with rewards. The curves use the cell nearest to the family's own size, and a tenth of the episodes: at least 100,
    or 30 with rewards."""
    choose: bool | Names = False
    """Model selection on the validation split: true for all swept options and variants, or a list of their keys."""
    budget: Count | None = None
    """The number of candidates per learner that `choose` samples at random (random search). By default, all."""
    freeze: bool = False
    """Whether to export the test episodes of each cell to a NumPy file."""
    options: dict[str, Any] = field(default_factory=dict)
    """`family.KEY`, `learner.KEY` and `train.KEY` options, written at the top level, as in `train.lr = 0.01`.
    Each goes to the families and learners that have it."""
    sweep: Sweep = field(default_factory=dict)
    """Options with a list of values each. Every combination of values is trained separately."""
    test_sweep: Sweep = field(default_factory=dict)
    """Options with a list of values each. The same runs are tested under each value, one option at a time."""
    variants: dict[str, Variant] = field(default_factory=dict)
    """Families and learners under new names, each in a table `[variants.NAME]`."""

    @property
    def all_seeds(self) -> tuple[int, ...]:
        """The distinct training seeds."""
        return tuple(range(self.seeds) if isinstance(self.seeds, int) else dict.fromkeys(self.seeds))

    @property
    def has_unlabelled_grid(self) -> bool:
        """Whether it sets `unlabelled` or `distractors`."""
        return bool(self.unlabelled or self.distractors)

    @property
    def has_python_objects(self) -> bool:
        """Whether it contains Python objects, which another process cannot rebuild from a name."""
        values = [variant.base for variant in self.variants.values()]
        for table in self.get_tables().values():
            values.extend(table.options.values())
            values.extend(value for swept_values in table.sweep.values() for value in swept_values)
        return not all(isinstance(value, str | int | float | list | tuple | None) for value in values)

    def get_variant(self, name: str) -> Variant:
        """Return the variant `name` with its `base` filled in. A name with no table gets an empty variant."""
        variant = self.variants.get(name, Variant())
        return replace(variant, base=name) if variant.base is None else variant

    def get_tables(self) -> dict[str, Study | Variant]:
        """Return the study and its variants by the prefix of their keys: `""` or `variants.NAME.`."""
        return {"": self, **{f"variants.{name}.": variant for name, variant in self.variants.items()}}


def is_training_option(key: str) -> bool:
    """Return whether the option `key` affects training only, and no test episode."""
    return key.startswith("train.") or key.rpartition(".")[2] in _TRAINING_ONLY_FAMILY_OPTIONS


def find_duplicate(names: Sequence[str]) -> str | None:
    """Return the first name that occurs more than once, if any."""
    return next((name for name in names if names.count(name) > 1), None)


def parse_study(table: Mapping[str, Any]) -> Study:
    """Convert the content of a study file to a `Study`.

    Raises:
        UsageError: If a key is unknown, a value is invalid, or two keys conflict.
    """
    study = _parse_table(Study(), table, prefix="")
    _validate_names(study)
    for prefix, nested_table in study.get_tables().items():
        _validate_table(nested_table, prefix, study)
    if study.choose and study.split == "val":
        raise UsageError("`choose` selects on the validation split, so `split` cannot be 'val'. Use another split.")
    _validate_sweeps(study)
    return study


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of a nested mapping."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _parse_null(value: Any) -> Any:
    """TOML has no null, so `none` and `null` stand for None, as on the command line."""
    return None if isinstance(value, str) and value.lower() in ("none", "null") else value


def _parse_swept_value(value: Any) -> Any:
    """Convert numeric text, so that the command line and a study file define equal studies."""
    with suppress(ValueError, TypeError):
        number = json.loads(value)
        if isinstance(number, int | float):
            return number
    return _parse_null(value)


def _parse_sweep(table: Any, location: str) -> Sweep:
    if not isinstance(table, Mapping):
        raise UsageError(f"{location} must be a table of options and their values, as in train.lr = [0.001, 0.01].")
    sweep = {key: tuple(map(_parse_swept_value, parse_list(values))) for key, values in _flatten_table(table)}
    for key, values in sweep.items():
        if not values or len(set(map(repr, values))) < len(values):
            raise UsageError(f"{location}.{key} must list at least one value, without duplicates; got {list(values)}.")
    group_options(sweep)  # Raises for a key that has no valid group.
    return sweep


def _parse_variants(tables: Any) -> dict[str, Variant]:
    if not isinstance(tables, Mapping) or not all(isinstance(table, Mapping) for table in tables.values()):
        raise UsageError("variants must contain one table for each name, as in [variants.NAME].")
    return {name: _parse_table(Variant(), table, f"variants.{name}.") for name, table in tables.items()}


def _parse_labels(table: Any) -> dict[str, str]:
    if not isinstance(table, Mapping):
        raise UsageError(
            f'labels must be a table of names and their labels, as in labels.maml = "MAML"; got {table!r}.'
        )
    labels = dict(_flatten_table(table))  # TOML splits an unquoted name at its dots.
    for name, label in labels.items():
        is_text = isinstance(label, str) and not any(unicodedata.category(char) in ("Cc", "Cs") for char in label)
        if not (is_text and label.strip() and len(label) <= MAX_LABEL_LENGTH):
            raise UsageError(
                f"labels.{name} must be one line of text, of 1 to {MAX_LABEL_LENGTH} characters; got {label!r}."
            )
    return {name: label.strip() for name, label in labels.items()}


def _parse_table[Table: (Study, Variant)](defaults: Table, table: Mapping[str, Any], prefix: str) -> Table:
    """Return `defaults` with the values of `table`. `prefix` precedes its keys in error messages."""
    field_values: dict[str, Any] = {}
    options: dict[str, Any] = {}
    valid_keys = [*(as_dict(defaults).keys() - {"options"}), *GROUPS]
    for key, value in table.items():
        if key in GROUPS and not isinstance(value, Mapping):
            suggestions = {"family": "families", "learner": "learners", "train": "steps"}
            suggestion = suggestions[key] if isinstance(defaults, Study) else "base"
            raise UsageError(
                f"{prefix}{key} must be a table of options, as in {key}.KEY = VALUE. Did you mean {suggestion!r}?"
            )
        if key.partition(".")[0] in GROUPS:
            options |= {name: _parse_null(leaf) for name, leaf in _flatten_table({key: value})}
        elif key not in valid_keys:
            raise create_unknown_name_error("key", prefix + key, (prefix + name for name in valid_keys))
        elif key in ("sweep", "test_sweep"):
            field_values[key] = _parse_sweep(value, prefix + key)
        elif key == "variants":
            field_values[key] = _parse_variants(value)
        elif key == "labels":
            field_values[key] = _parse_labels(value)
        else:
            field_values[key] = value
    base = field_values.get("base")
    if isinstance(base, Family | Mixture):  # The object's non-default options become options of its variant.
        base_options = build_mixture(base).get_non_default_options()
        options = {f"family.{key}": value for key, value in base_options.items()} | options
    return replace_options(defaults, field_values | {"options": options}, prefix.removesuffix("."))


def _validate_names(study: Study) -> None:
    for key, names, example in (("families", study.families, "omniglot"), ("learners", study.learners, "protonet")):
        if not names or "" in names:
            raise UsageError(f'A study needs {key}, as in {key} = ["{example}"].')
    for names in (study.families + study.test_on, study.learners):
        duplicate = find_duplicate(names)
        if duplicate:
            raise UsageError(f"{duplicate} is listed twice. To use it with other options, define a variant.")


def _validate_table(table: Study | Variant, prefix: str, study: Study) -> None:
    family_names = study.families + study.test_on
    if isinstance(table.episodes, dict):
        for name in table.episodes:
            if name not in family_names:
                raise create_unknown_name_error("family", f"{prefix}episodes.{name}", family_names)
    option_keys = {*table.options, *table.sweep}
    if "train.seed" in option_keys:
        raise UsageError(f"{prefix}train.seed cannot be set in a study. Set `seeds` to a count or a list of seeds.")
    conflicting_keys = table.options.keys() & {*table.sweep, *study.sweep}
    if conflicting_keys:
        raise UsageError(f"{prefix}{min(conflicting_keys)} is both set and swept. Remove one of the two.")
    if table.steps and "train.steps" in option_keys:
        raise UsageError(f"{prefix}steps and {prefix}train.steps are the same option. Remove one of the two.")


def _validate_sweeps(study: Study) -> None:
    if study.has_unlabelled_grid and study.test_sweep.keys() & {"family.unlabelled", "family.distractors"}:
        raise UsageError(
            "`unlabelled` and `distractors` already define a test grid. Remove family.unlabelled and "
            "family.distractors from test_sweep."
        )
    for key in study.test_sweep:
        if is_training_option(key):
            raise UsageError(f"test_sweep.{key} requires new training, so it belongs in `sweep`.")
    for sweep in (study.sweep, study.test_sweep):
        for axis in ("ways", "shots"):
            if f"family.{axis}" in sweep:
                raise UsageError(
                    f"family.{axis} cannot be swept. Set `{axis}` for the test grid, or sweep train.{axis}."
                )
