"""Records the complete rollouts of one task, and the frames that its environment renders."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Discrete
from gymnasium.vector import VectorWrapper
from PIL import Image
from torch import Tensor

from tasksuite.core.rng import Stream
from tasksuite.predictions import Prediction
from tasksuite.protocol import (
    EXPERT,
    Episode,
    Evidence,
    Family,
    Key,
    Query,
    Spec,
    Step,
    get_base_family,
    get_capability,
)
from tasksuite.protocol.runner import play
from tasksuite.rl.family import HasSimulator
from tasksuite.rl.trial import Trial
from tasksuite.runs.factory import AnyLearner
from tasksuite.spaces import Choice
from tasksuite.wrappers.base import TransformedEpisode

MAX_FRAME_COUNT = 100
_FRAME_SIZE = 320  # The length in pixels of a stored frame's longer side.


class Rollout(NamedTuple):
    observations: np.ndarray  # (step + 1) value; flattened, and ending with the result of the last action
    actions: np.ndarray  # step ...
    rewards: np.ndarray  # step

    def truncate_steps(self, step_count: int) -> Rollout:
        """Return the first `step_count` steps."""
        return Rollout(self.observations[: step_count + 1], self.actions[:step_count], self.rewards[:step_count])


class RecordedBatch(NamedTuple):
    """Rollouts that ran in parallel."""

    name: str
    rollouts: list[Rollout]
    frames: dict[int, Image.Image]  # of the first rollout, by the number of steps taken

    @property
    def step_count(self) -> int:
        """The length of the longest rollout."""
        return max(len(rollout.rewards) for rollout in self.rollouts)

    @property
    def title(self) -> str:
        """The name and the mean return."""
        mean_return = np.mean([rollout.rewards.sum() for rollout in self.rollouts])
        title = f"{self.name}: return {round(mean_return, 6):z.4g}"
        return f"{title} (mean of {len(self.rollouts)})" if len(self.rollouts) > 1 else title

    def select_first_rollout(self) -> RecordedBatch:
        """Return a copy of the batch that holds only its first rollout."""
        return self._replace(rollouts=self.rollouts[:1])


class Recording(NamedTuple):
    """The recorded rollouts of one task, with the metadata that plots need."""

    spec: Spec  # of the family without its wrappers
    batches: list[RecordedBatch]
    adaptation_batch_count: int  # the number of initial batches that do not count towards the return
    way_count: int
    goal: np.ndarray | None  # its position in the plane, if the family has goals
    best_arm: int | None  # the expert's action, if the family is a bandit without observations


class _InfoRecorder(VectorWrapper):
    """Stores the `info` of the last step. It holds the final observation of a trial, which no evidence reports."""

    info: dict[str, Any]

    def step(self, actions: Any) -> Any:
        *transition, self.info = self.env.step(actions)
        return *transition, self.info


class _Transition(NamedTuple):
    query: Query
    key: Key
    next_observations: Tensor  # rollout ...


class _EpisodeRecorder:
    """Wraps an episode of one task, and records its transitions and frames batch by batch.

    Args:
        episode: The innermost episode, whose observations no wrapper has altered.
        renderer: The family that renders frames, or None to capture none.
    """

    def __init__(self, episode: Any, renderer: HasSimulator | None) -> None:
        self._episode = episode
        self._renderer = renderer

    def get_privileged_info(self) -> Any:
        return self._episode.get_privileged_info()

    def start(self) -> tuple[Evidence, Query]:
        self.transitions_by_batch: list[list[_Transition]] = []
        self.frames_by_batch: list[dict[int, Image.Image]] = []
        self.adaptation_batch_count = 0
        self._start_batch()
        evidence, self._query = self._episode.start()
        return evidence, self._query

    def _start_batch(self) -> None:
        self.transitions_by_batch.append([])
        self.frames_by_batch.append({})
        self._frame_stride = 1

    def _capture_frame(self) -> None:
        """Store a frame of the first rollout, if it is running and is in the first or the last batch."""
        renderer = self._renderer
        if renderer is None or len(self.frames_by_batch) not in (1, len(renderer.batches)):
            return
        step_index = len(self.transitions_by_batch[-1])
        if not self._query.mask[0, 0] or step_index % self._frame_stride:
            return
        # The rollout's length is not known in advance, so the frame rate is halved whenever the limit is reached.
        if len(self.frames_by_batch[-1]) == MAX_FRAME_COUNT:
            self._frame_stride *= 2
            self.frames_by_batch[-1] = dict(list(self.frames_by_batch[-1].items())[::2])
            if step_index % self._frame_stride:
                return
        with suppress(NotImplementedError):  # A simulator need not support rendering.
            frame = renderer.frame(self._episode.envs, 0)
            if frame is not None:
                self.frames_by_batch[-1][step_index] = _resize_frame(Image.fromarray(frame).convert("RGB"))

    def _step_with_info(self, prediction: Prediction, stream: Stream) -> tuple[Step, dict[str, Any] | None]:
        """Step the episode, and return the environments' `info` too, or None if it is not a `Trial`."""
        episode = self._episode
        if not isinstance(episode, Trial):
            return episode.step(prediction, stream), None
        info_recorder = _InfoRecorder(episode.envs)
        episode.envs = info_recorder
        step = episode.step(prediction, stream)
        if episode.envs is info_recorder:  # Otherwise the trial has replaced its environments for a new batch.
            episode.envs = info_recorder.env
        return step, info_recorder.info

    def _get_next_observations(self, step: Step, info: dict[str, Any] | None) -> Tensor:
        """Return the observations to which the step's actions led, before any reset, with shape `rollout ...`.

        The next round's evidence reports them or, at the last step of a trial, `info["final_obs"]`. If neither does, as
        at the end of an episode that is not a `Trial`, the observations from before the step are repeated.
        """
        observations = self._query.x[0].clone()
        if step.following:
            evidence, _ = step.following
            if evidence.after[0].shape == observations.shape:
                return evidence.after[0]
        if info is not None:
            for rollout_index in self._query.mask[0].nonzero()[:, 0].tolist():
                observations[rollout_index] = torch.from_numpy(np.array(info["final_obs"][rollout_index]))
        return observations

    def step(self, prediction: Prediction, stream: Stream) -> Step:
        self._capture_frame()
        step, info = self._step_with_info(prediction, stream)
        transition = _Transition(self._query, step.key, self._get_next_observations(step, info))
        self.transitions_by_batch[-1].append(transition)
        if step.following:
            evidence, next_query = step.following
            if evidence.ends_batch() or next_query.mask.shape != self._query.mask.shape:
                self.adaptation_batch_count += step.practice
                self._start_batch()
            self._query = next_query
        return step


def _resize_frame(frame: Image.Image) -> Image.Image:
    scale = _FRAME_SIZE / max(frame.size)
    size = (max(1, round(frame.width * scale)), max(1, round(frame.height * scale)))
    return frame.resize(size, Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.LANCZOS)


def _insert_recorder(episode: Episode, renderer: HasSimulator | None) -> tuple[Episode, _EpisodeRecorder]:
    """Insert a recorder beneath all wrappers, so that it records the agent's true position without their noise."""
    if isinstance(episode, TransformedEpisode):
        inner_episode, recorder = _insert_recorder(episode.episode, renderer)
        return episode._replace(episode=inner_episode), recorder
    recorder = _EpisodeRecorder(episode, renderer)
    return recorder, recorder


def _split_rollouts(transitions: list[_Transition]) -> list[Rollout]:
    """Convert the transitions of one batch into its rollouts, omitting the steps after each has ended."""
    rollouts = []
    for index in range(transitions[0].query.mask.shape[1]):
        steps = [transition for transition in transitions if transition.query.mask[0, index]]
        if not steps:
            continue
        observations = torch.stack([*(step.query.x[0, index] for step in steps), steps[-1].next_observations[index]])
        flat_observations = observations.reshape(len(observations), -1)
        actions = torch.stack([step.key.y[0, index] for step in steps])
        rewards = torch.stack([step.key.reward[0, index] for step in steps])
        rollouts.append(Rollout(flat_observations.numpy(), actions.numpy(), rewards.double().numpy()))
    return rollouts


def _format_batch_name(batch_index: int, has_updates: bool) -> str:
    if not has_updates:
        return f"rollout {batch_index + 1}"
    if batch_index == 0:
        return "before adapting"
    return "after 1 update" if batch_index == 1 else f"after {batch_index} updates"


def record_trial(
    learner: AnyLearner, family: Family, split: str, index: int, seeds: Tensor, captures_frames: bool
) -> Recording:
    """Play one task of a family with rewards, and record its rollouts.

    Args:
        learner: The policy.
        family: A family whose feedback is rewards.
        split: The episode's split.
        index: The episode's index within the split.
        seeds: One seed, for the learner and for sampling its actions.
        captures_frames: Whether to store any frames that the environment renders in the first and the last batch.
    """
    spec = get_base_family(family).spec
    simulated_family = get_capability(family, HasSimulator)
    renderer = simulated_family if captures_frames else None
    episode, recorder = _insert_recorder(family.episodes(split, [index]), renderer)
    way_count = play(learner, episode, seeds).rounds[0].query.ways.shape[1]
    has_updates = recorder.adaptation_batch_count > 0
    batches = [
        RecordedBatch(_format_batch_name(batch_index, has_updates), _split_rollouts(transitions), frames)
        for batch_index, (transitions, frames) in enumerate(
            zip(recorder.transitions_by_batch, recorder.frames_by_batch, strict=True)
        )
    ]
    goal = None
    if simulated_family is not None:
        task_stream, _ = family.streams(split, [index])
        goals = simulated_family.goals(split, task_stream)
        goal = None if goals is None else goals[0]
    best_arm = None
    if spec.secret == EXPERT and spec.inputs == Discrete(1) and isinstance(spec.targets, Choice):
        get_expert_actions = recorder.get_privileged_info()
        best_arm = int(get_expert_actions()[0, 0])
    return Recording(spec, batches, recorder.adaptation_batch_count, way_count, goal, best_arm)
