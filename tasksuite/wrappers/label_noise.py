"""Noise on the labels of the evidence."""

from dataclasses import dataclass
from functools import partial

import torch
from gymnasium.spaces import Box

from tasksuite.core.errors import UsageError
from tasksuite.core.rng import Stream
from tasksuite.options import NonNegative
from tasksuite.protocol import Episode, Evidence, Family, Indices, is_online
from tasksuite.sampling.item_transforms import add_gaussian_noise, hash_items
from tasksuite.sampling.plan import SamplingPlan, get_sampling_plan
from tasksuite.spaces import Choice
from tasksuite.wrappers.base import FamilyWrapper, transform_episode


def corrupt_labels(evidence: Evidence, strength: float, data_stream: Stream) -> Evidence:
    """Add label noise. An item's noise depends on its input, so it is the same at any ways and shots.

    Args:
        evidence: Evidence with clean labels.
        strength: For classes, the probability that a label is replaced by a uniformly chosen other way. For values,
            the standard deviation of additive Gaussian noise.
        data_stream: A random stream of shape `task`.

    Returns:
        The evidence with noisy labels.
    """
    labels = evidence.y
    item_stream = Stream.of("label noise", hash_items(evidence.x, 2) ^ data_stream.keys[:, None])
    if labels.is_floating_point():
        return evidence._replace(y=add_gaussian_noise(labels, strength, item_stream))
    way_count = evidence.ways.shape[1]
    other_way_mask = evidence.ways[:, None] & (torch.arange(way_count) != labels[..., None])
    wrong_labels = torch.where(other_way_mask, item_stream.fork("other").each(way_count).uniform(), -1).argmax(-1)
    is_corrupted = (item_stream.uniform() < strength) & other_way_mask.any(-1)
    return evidence._replace(y=torch.where(is_corrupted, wrong_labels, labels))


@dataclass(frozen=True, kw_only=True)
class LabelNoiseWrapper(FamilyWrapper):
    """Corrupts the support labels. The targets against which queries are scored stay clean."""

    @dataclass(frozen=True)
    class Options(FamilyWrapper.Options):
        label_noise: NonNegative = 0.0
        """Noise on support labels: for classes, the probability that a label is replaced by another way, and for
        regression, the standard deviation of Gaussian noise. Queries keep their true targets."""

    options: Options

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.spec.targets, Choice) and self.options.label_noise > 1:
            raise UsageError(
                f"For classes, family.label_noise is a probability from 0 to 1; got {self.options.label_noise}."
            )

    @classmethod
    def find_missing_requirement(cls, option_name: str, family: Family) -> str | None:
        spec = family.spec
        is_supported = spec.feedback == "labels" and isinstance(spec.targets, Choice | Box)
        return None if is_supported else "labelled classes or values"

    def _add_noise(self, episode: Episode, data_stream: Stream) -> Episode:
        corrupt = partial(corrupt_labels, strength=self.options.label_noise, data_stream=data_stream)
        return transform_episode(episode, evidence=corrupt)

    def get_sampling_plan(self, split: str) -> SamplingPlan | None:
        plan = get_sampling_plan(self.base, split)
        if plan is None:
            return None
        return plan.with_transform(lambda episode, pool, data_stream: self._add_noise(episode, data_stream))

    def episodes(self, split: str, indices: Indices) -> Episode:
        task_stream, data_stream = self.streams(split, indices)
        plan = None if is_online(self) else self.get_sampling_plan(split)
        if plan is None:
            return self._add_noise(self.base.episodes(split, indices), data_stream)
        # The noise is seeded by pool indices here too, so that these episodes equal those of the sampling plan.
        self.validate_split(split)
        return plan.load_episodes(task_stream, data_stream)
