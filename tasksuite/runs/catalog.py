"""The catalogue of registered families and learners, and of which learners run on which families."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from textwrap import fill
from typing import Any

from tasksuite.core import registry
from tasksuite.core.errors import UsageError
from tasksuite.core.text_tables import format_table
from tasksuite.protocol import Family, get_base_family
from tasksuite.runs import factory
from tasksuite.runs.factory import AnyLearner
from tasksuite.runs.records import serialize_options
from tasksuite.wrappers.chain import get_family_options

_LINE_WIDTH = 120


@dataclass(frozen=True)
class Catalogue:
    """The registered families and learners. It prints as `tasksuite list` does.

    Attributes:
        families: The `name`, `summary` and default `options` of each family.
        learners: The same for each learner.
        pairs: For each `family` and `learner`, whether it `runs`, and otherwise the `reason`.
        faults: The error message of each plug-in that cannot be loaded.
    """

    families: list[dict[str, Any]]
    learners: list[dict[str, Any]]
    pairs: list[dict[str, Any]]
    faults: list[str]

    def records(self) -> dict[str, Any]:
        """Return the attributes as a dict of JSON values."""
        return dict(vars(self))

    def __repr__(self) -> str:
        reasons_by_family = defaultdict[str, list[str | None]](list)
        for pair in self.pairs:
            reasons_by_family[pair["family"]].append(pair["reason"])
        family_groups = _join_names_by_key((tuple(reasons), name) for name, reasons in reasons_by_family.items())
        sections = [
            _format_summaries("Family", self.families),
            _format_summaries("Learner", self.learners),
            "What runs, and why not",
            *(self._format_family_group(names, reasons) for reasons, names in family_groups.items()),
            *self.faults,
        ]
        return "\n\n".join(sections)

    def _format_family_group(self, family_names: str, reasons: Sequence[str | None]) -> str:
        """Format the section of the families that have the same `reasons`, one per learner."""
        learner_names = [learner["name"] for learner in self.learners]
        names_by_reason = _join_names_by_key(zip(reasons, learner_names, strict=True))
        lines = [f"{family_names}:", f"  Runs: {names_by_reason.pop(None, 'nothing')}."]
        lines += [f"  Not {names}: {reason}." for reason, names in names_by_reason.items()]
        return "\n".join(fill(line, _LINE_WIDTH, subsequent_indent="    ", break_on_hyphens=False) for line in lines)


def _format_summaries(heading: str, entries: Sequence[dict[str, Any]]) -> str:
    return format_table([[heading, ""], *([entry["name"], entry["summary"]] for entry in entries)])


def _join_names_by_key(keyed_names: Iterable[tuple[Any, str]]) -> dict[Any, str]:
    """Group the names of `(key, name)` pairs by key, and join each group with commas."""
    names_by_key = defaultdict(list)
    for key, name in keyed_names:
        names_by_key[key].append(name)
    return {key: ", ".join(names) for key, names in names_by_key.items()}


def _get_docstring_summary(cls: type) -> str:
    return (cls.__doc__ or "").partition("\n")[0].strip()


def _create_family_entry(name: str, family: Family) -> dict[str, Any]:
    summary = _get_docstring_summary(type(get_base_family(family)))
    return {"name": name, "summary": summary, "options": serialize_options(get_family_options(family))}


def _create_learner_entry(name: str, learner_class: type[AnyLearner]) -> dict[str, Any]:
    preset = registry.PRESETS.get(name, {})
    targets = registry.TARGETS["learner"]
    primary_name = next(other_name for other_name, target in targets.items() if target == targets[name])
    if primary_name == name:
        summary = _get_docstring_summary(learner_class)
    elif preset:
        summary = f"{primary_name} with {', '.join(f'{key}={value}' for key, value in preset.items())}."
    else:
        summary = f"Another name for {primary_name}."
    return {"name": name, "summary": summary, "options": {**serialize_options(learner_class.Options()), **preset}}


def _load_registered[Value](kind: registry.Kind, load: Callable[[str], Value]) -> tuple[dict[str, Value], list[str]]:
    """Return `load(name)` for each registered name of `kind`, and the error messages of those that fail."""
    values = {}
    errors = []
    for name in registry.TARGETS[kind]:
        try:
            values[name] = load(name)
        except UsageError as error:
            errors.append(str(error))
    return values, errors


def catalogue() -> Catalogue:
    """Return every registered family and learner, with its default options. No data are loaded."""
    families, family_errors = _load_registered("family", factory.family)
    learner_classes, learner_errors = _load_registered("learner", factory.resolve_learner_class)
    pairs = []
    for family_name, family in families.items():
        for learner_name, learner_class in learner_classes.items():
            reason = learner_class.objection(family.spec)
            pairs.append({"family": family_name, "learner": learner_name, "runs": not reason, "reason": reason})
    return Catalogue(
        families=[_create_family_entry(name, family) for name, family in families.items()],
        learners=[_create_learner_entry(name, learner_class) for name, learner_class in learner_classes.items()],
        pairs=pairs,
        faults=family_errors + learner_errors,
    )
