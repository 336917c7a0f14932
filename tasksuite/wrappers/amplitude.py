"""Scaling of regression targets, to test tasks outside the training range."""

import math
from dataclasses import dataclass

from gymnasium.spaces import Box
from torch import Tensor

from tasksuite.core.rng import Stream
from tasksuite.options import Positive
from tasksuite.predictions import Prediction, prediction_dataclass
from tasksuite.protocol import Episode, Evidence, Family, Indices, Key, get_ceiling, get_true_distribution
from tasksuite.protocol.metrics import NLL, get_metrics
from tasksuite.sampling.plan import SamplingPlan, get_sampling_plan
from tasksuite.wrappers.base import FamilyWrapper, transform_episode


@prediction_dataclass
class ScaledPrediction:
    """The distribution of `factor` times a value from `unscaled`."""

    factor: float
    unscaled: Prediction

    def log_prob(self, y: Tensor) -> Tensor:
        return self.unscaled.log_prob(y / self.factor) - math.prod(y.shape[2:]) * math.log(self.factor)

    def point(self) -> Tensor:
        return self.factor * self.unscaled.point()

    def sample(self, stream: Stream) -> Tensor:
        return self.factor * self.unscaled.sample(stream)


@dataclass(frozen=True, kw_only=True)
class AmplitudeWrapper(FamilyWrapper):
    """Multiplies all targets by a constant, and rescales the ceiling and the true distribution to match."""

    @dataclass(frozen=True)
    class Options(FamilyWrapper.Options):
        amplitude: Positive = 1.0
        """For regression, the factor by which all targets are multiplied."""

    options: Options

    @classmethod
    def find_missing_requirement(cls, option_name: str, family: Family) -> str | None:
        spec = family.spec
        return None if spec.feedback == "labels" and isinstance(spec.targets, Box) else "numeric targets"

    def _scale_targets[Message: (Evidence, Key)](self, message: Message) -> Message:
        return message._replace(y=message.y * self.options.amplitude)

    def _scale_episode(self, episode: Episode) -> Episode:
        return transform_episode(episode, evidence=self._scale_targets, key=self._scale_targets)

    def episodes(self, split: str, indices: Indices) -> Episode:
        return self._scale_episode(self.base.episodes(split, indices))

    def get_sampling_plan(self, split: str) -> SamplingPlan | None:
        plan = get_sampling_plan(self.base, split)
        if plan is None:
            return None
        return plan.with_transform(lambda episode, pool, data_stream: self._scale_episode(episode))

    def ceiling(self, split: str, indices: Indices) -> Tensor | None:
        """Return the oracle score of `base`, an `nll` or a squared error, converted to the scaled targets."""
        scores = get_ceiling(self.base, split, indices)
        if scores is None:
            return None
        amplitude = self.options.amplitude
        if get_metrics(self.spec)[0] is NLL:  # Scaling n values by a divides their density by a**n.
            return scores + math.prod(self.spec.targets.shape or ()) * math.log(amplitude)
        return scores * amplitude**2

    def get_true_distribution(self, split: str, indices: Indices) -> Prediction | None:
        distribution = get_true_distribution(self.base, split, indices)
        return None if distribution is None else ScaledPrediction(self.options.amplitude, distribution)
