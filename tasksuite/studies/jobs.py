"""The units of work of a study."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tasksuite.nn.backbone import find_backbones
from tasksuite.protocol import Family
from tasksuite.runs.factory import AnyLearner
from tasksuite.runs.mixture import Mixture
from tasksuite.runs.models import Model, list_shared_parameters
from tasksuite.studies.naming import CellId


class Evaluation(NamedTuple):
    """The scoring of one job's model in one cell: one test family, condition and (ways, shots) size.

    Attributes:
        cell_id: Where the scores belong in the results.
        cell: The family, with the cell's condition, ways and shots applied.
        split: The split from which episodes are sampled.
        episode_count: The requested number of episodes.
        option_overrides: The learner options that are changed for this evaluation.
        key: The cache key, which names the score file.
        learner_options: The learner's `Options`, to which `option_overrides` apply.
    """

    cell_id: CellId
    cell: Family
    split: str
    episode_count: int
    option_overrides: dict[str, Any]
    key: str
    learner_options: Any = None


class ModelInfo(NamedTuple):
    """The size and backbone of a model, as leaderboards show them."""

    parameter_count: int  # trainable parameters
    shared_parameter_count: int  # those that every member of a mixture trains
    backbone: str


def describe_model(model: Model) -> ModelInfo:
    """Count the trainable parameters of `model` and name its backbones."""
    backbone_names = dict.fromkeys(backbone.name for backbone in find_backbones(model))
    return ModelInfo(
        parameter_count=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        shared_parameter_count=sum(weight.numel() for weight in list_shared_parameters(model) if weight.requires_grad),
        backbone=", ".join(backbone_names),
    )


@dataclass(eq=False)
class Job:
    """One training run and its evaluations, or the evaluations of an untrained learner.

    Attributes:
        title: The name in progress messages and failures.
        mixture: The training families, or the test family of an untrained learner.
        learner: A name or a class. Names stay unresolved, so that a worker process loads the code itself.
        options: The `learner.KEY` and `train.KEY` options.
        seed: The training seed, or None for an untrained learner.
        run_name: The name of the run's directory under `runs/`, or None for an untrained learner.
        model_info: The size and backbone of the model.
        evaluations: The cells to score.
        unused_keys: The study's options that have no effect on this job.
    """

    title: str
    mixture: Mixture
    learner: str | type[AnyLearner]
    options: dict[str, Any]
    seed: int | None
    run_name: str | None
    model_info: ModelInfo
    evaluations: list[Evaluation] = field(default_factory=list)
    unused_keys: frozenset[str] = frozenset()


class Failure(NamedTuple):
    """An error in one job."""

    job: str  # the job's title
    cause: str  # a one-line description
    trace: str = ""  # the traceback, if there is one
