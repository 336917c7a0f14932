"""The configuration of an experiment, with every name and path resolved."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

from tasksuite.options import group_options
from tasksuite.runs.factory import LearnerArgument, ResolvedLearner, resolve_learner
from tasksuite.runs.mixture import Mixture, build_mixture
from tasksuite.runs.models import validate_compatibility
from tasksuite.runs.records import CodePaths, list_code_paths


@dataclass(frozen=True)
class ExperimentConfig:
    """The families, learner and options of one training run. `resolve_experiment` creates one.

    The option mappings are read-only. They hold only what the user set, without the group's prefix, and take no part
    in the hash, because their values may be lists.

    Attributes:
        mixture: The training families, built with `family_options`.
        learner: The learner's name and class.
        family_options: The user's `family.KEY` options.
        learner_options: The user's `learner.KEY` options, which override the recipe's.
        train_options: The user's `train.KEY` options, which override the recipe's.
        code: The Python files that the run in `train.start` is allowed to execute.

    Raises:
        UsageError: If the learner cannot be trained on the mixture.
    """

    mixture: Mixture
    learner: ResolvedLearner
    family_options: Mapping[str, Any] = field(hash=False)
    learner_options: Mapping[str, Any] = field(hash=False)
    train_options: Mapping[str, Any] = field(hash=False)
    code: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        validate_compatibility(self.mixture, self.learner)

    def get_option_groups(self) -> dict[str, dict[str, Any]]:
        """Return a mutable copy of the user's options, under the keys `family`, `learner` and `train`."""
        return {
            "family": dict(self.family_options),
            "learner": dict(self.learner_options),
            "train": dict(self.train_options),
        }


def resolve_experiment(
    family: Any, learner: LearnerArgument, options: Mapping[str, Any] | None = None, code: CodePaths = ()
) -> ExperimentConfig:
    """Resolve the arguments of `train` into objects.

    Args:
        family: Anything that `build_mixture` takes.
        learner: A registered name, a `file.py:Name` or a class.
        options: Options with the keys `family.KEY`, `learner.KEY` and `train.KEY`.
        code: The Python files that the run in `train.start` is allowed to execute.

    Returns:
        The validated configuration.

    Raises:
        UsageError: If a name, an option group or a family option is invalid, or the learner does not fit the family.
    """
    groups = group_options(options)
    return ExperimentConfig(
        mixture=build_mixture(family, **groups["family"]),
        learner=resolve_learner(learner),
        family_options=MappingProxyType(groups["family"]),
        learner_options=MappingProxyType(groups["learner"]),
        train_options=MappingProxyType(groups["train"]),
        code=tuple(list_code_paths(code)),
    )
