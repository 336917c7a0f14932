"""Runs a copy of a user's learner on probe episodes, and reduces its predictions to one comparable vector."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from tasksuite.nn.global_generators import fork_generators
from tasksuite.predictions import validate_prediction
from tasksuite.protocol import Learner, Query, Round
from tasksuite.protocol.runner import embed_round, map_tensors

TESTED_TASK_INDEX = 1
DEFAULT_TASK_INDICES = (0, TESTED_TASK_INDEX)  # The last task of a batch is the one whose outputs are compared.
_MAX_OUTPUT_MAGNITUDE = 1e3


def select_tasks(rounds: list[Round], task_indices: Sequence[int]) -> list[Round]:
    """Return `rounds` with only the tasks at `task_indices`, in that order."""
    return map_tensors(itemgetter(list(task_indices)), rounds)


def embed_rounds(learner: Learner[Any], rounds: list[Round]) -> list[Round]:
    """Return `rounds` with their inputs embedded by `learner`."""
    return [embed_round(learner, round_) for round_ in rounds]


def play_rounds(
    learner: Learner[Any],
    rounds: list[Round],
    seeds: Sequence[int],
    before_predict: Callable[[Any, Query], Any] | None = None,
    omits_discrete_points: bool = False,
) -> Tensor:
    """Play embedded rounds, and return the outputs for the last query of the last task in each round.

    Args:
        learner: The learner.
        rounds: Rounds whose inputs are already embedded.
        seeds: One seed per task, for `init`.
        before_predict: A callback that receives the state and the query before each call of `predict`.
        omits_discrete_points: Whether to omit point predictions that are not floating-point, such as class labels.

    Returns:
        The log-probabilities and point predictions, concatenated into one vector.
    """
    state = learner.init(torch.tensor(seeds))
    outputs = [torch.zeros(1)]  # It keeps the result defined if the query is masked in every round.
    for support, query, key in rounds:
        state = learner.observe(state, support if learner.takes_unlabelled else support.without_unlabelled())
        if before_predict:
            before_predict(state, query)
        prediction = validate_prediction(learner.predict(state, query))
        log_probs = prediction.log_prob(key.y)
        if log_probs.shape != query.mask.shape:
            raise ValueError(
                f"log_prob has the shape {list(log_probs.shape)}, not {list(query.mask.shape)}: a prediction must "
                "return one log-probability per task and query"
            )
        if not query.mask[-1, -1]:
            continue
        outputs.append(log_probs[-1, -1])
        point = prediction.point()[-1, -1]
        if point.is_floating_point() or not omits_discrete_points:
            outputs.append(point)
    flat_outputs = torch.cat([output.double().flatten() for output in outputs])
    return flat_outputs.clamp(-_MAX_OUTPUT_MAGNITUDE, _MAX_OUTPUT_MAGNITUDE)


def compute_outputs(
    learner: Learner[Any], rounds: list[Round], task_indices: Sequence[int] = DEFAULT_TASK_INDICES, global_seed: int = 0
) -> Tensor:
    """Play the tasks at `task_indices` with `play_rounds`, after seeding the global generators with `global_seed`."""
    with fork_generators(global_seed):
        return play_rounds(learner, select_tasks(rounds, task_indices), task_indices)


def compute_continuous_outputs(
    learner: Learner[Any], rounds: list[Round], task_indices: Sequence[int] = DEFAULT_TASK_INDICES
) -> Tensor:
    """Return the outputs of `play_rounds` without discrete point predictions, for a comparison between batch shapes.

    Rounding differs between shapes, and decides the argmax of an untrained learner's nearly equal logits.
    """
    with fork_generators(0):
        return play_rounds(learner, select_tasks(rounds, task_indices), task_indices, omits_discrete_points=True)
