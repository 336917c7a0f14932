"""Plays the first episodes of a split with a learner, and computes each metric's score in each episode."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tasksuite.core.allocator import retain_freed_memory
from tasksuite.core.rng import Stream
from tasksuite.protocol import Episode, Family, Learner, Round, get_max_batch_size, is_online
from tasksuite.protocol.metrics import ACCURACY, compute_item_scores, compute_task_scores, get_metrics
from tasksuite.protocol.runner import Transcript, create_embed_function, map_tensors, play
from tasksuite.runs.memory_limits import validate_evaluation_memory
from tasksuite.sampling.embedding_cache import BATCH_VALUE_COUNT, EmbeddingCache
from tasksuite.sampling.plan import get_sampling_plan
from tasksuite.scoring import breakdown, diagnostics
from tasksuite.scoring.label_scores import compute_label_scores
from tasksuite.wrappers.online import BY_INSTANCE, compute_instance_scores

LABEL_SCORES_PREFIX = "by label: "

# A batch of episodes whose items are vectors stays within both limits, so that it fits in the CPU's cache.
_MAX_BATCH_VECTORS = 2**14
_MAX_BATCH_VECTOR_VALUES = 2**24

# (family, split, episode indices, episodes, generated samples) -> each metric's score in each episode
type SampleScorer = Callable[[Any, str, Tensor, Round, Tensor], dict[str, Tensor]]


@contextmanager
def use_eval_mode(learner: Learner[Any]) -> Iterator[None]:
    """Disable gradients and put `learner` in evaluation mode, then restore the mode of each of its modules."""
    retain_freed_memory()
    training_flags = {module: module.training for module in learner.modules()}
    try:
        with torch.no_grad():
            learner.eval()
            yield
    finally:
        for module, is_training in training_flags.items():
            module.training = is_training


class _PlayedBatch(NamedTuple):
    indices: Tensor
    seeds: Tensor
    episode: Round
    transcript: Transcript


def _compute_breakdowns(family: Family, transcript: Transcript) -> dict[str, Tensor]:
    """Compute the scores besides the metrics: those that the episode reports, and those by rollout and by instance."""
    scores = {name: values.double() for name, values in transcript.scores.items()}
    if family.spec.feedback == "rewards":
        scores[breakdown.BATCH_RETURNS] = breakdown.compute_batch_returns(transcript)
    if is_online(family):
        item_scores = compute_item_scores(get_metrics(family.spec)[0], transcript)
        scores[BY_INSTANCE] = compute_instance_scores(item_scores, transcript)
    return scores


class Scorer:
    """Scores one learner on any number of families.

    It caches the embeddings of pool items between calls, so create a new one whenever the learner's weights change.

    Args:
        learner: The learner, already on `device`.
        split: The split from which episodes are sampled. They are always sampled on the CPU.
        device: The device on which episodes are played.
    """

    def __init__(self, learner: Learner[Any], split: str, device: torch.device) -> None:
        self.learner = learner
        self.split = split
        self._device = device
        self._embedding_cache: EmbeddingCache | None = None

    def __call__(
        self,
        family: Family,
        episode_count: int,
        advance: Callable[[int], None] = lambda count: None,
        with_diagnostics: bool = False,
        with_label_scores: bool = False,
        score_samples: SampleScorer | None = None,
    ) -> dict[str, Tensor]:
        """Compute each metric's score in episodes 0 to `episode_count - 1`.

        Args:
            family: The family at one size.
            episode_count: The number of episodes.
            advance: Called with the number of episodes in each finished batch.
            with_diagnostics: Whether to add `calibration` and `order`, on a family with labels.
            with_label_scores: Whether to add the result of `compute_label_scores` for each metric, under
                `LABEL_SCORES_PREFIX + name`.
            score_samples: Scores generated samples. With diagnostics, its results take the place of `order`.

        Returns:
            Tensors on the CPU whose first axis is `episode`. `order` and the scores of samples cover only the first
            tenth of the episodes, and at least 10. With rewards, `BATCH_RETURNS` has the shape `episode batch`.
        """
        metrics = get_metrics(family.spec)
        scores = {metric.name: torch.empty(episode_count, dtype=torch.float64) for metric in metrics}
        extra_scores = defaultdict[str, list[Tensor]](list)
        with_diagnostics = with_diagnostics and family.spec.feedback == "labels"
        costly_episode_count = min(episode_count, max(10, episode_count // 10))
        with use_eval_mode(self.learner):
            sample_episodes, embed = self._create_episode_source(family)
            batch_size = self._choose_batch_size(family, sample_episodes(torch.zeros(1, dtype=torch.int64)), embed)
            for start in range(0, episode_count, batch_size):
                indices = torch.arange(start, min(start + batch_size, episode_count))
                episode = sample_episodes(indices)
                seeds = Stream.of("evaluation", indices).keys.to(self._device)
                transcript = play(self.learner, episode, seeds, embed)

                batch_scores = {}
                for metric in metrics:
                    scores[metric.name][indices] = compute_task_scores(metric, transcript).cpu()
                    if with_label_scores:
                        batch_scores[LABEL_SCORES_PREFIX + metric.name] = compute_label_scores(metric, transcript)
                batch_scores |= _compute_breakdowns(family, transcript)
                gaps = diagnostics.compute_calibration_gaps(transcript) if with_diagnostics else None
                if gaps is not None:
                    batch_scores["calibration"] = gaps
                if with_diagnostics and isinstance(episode, Round) and start < costly_episode_count:
                    select_tasks = itemgetter(slice(costly_episode_count - start))
                    batch = map_tensors(select_tasks, _PlayedBatch(indices, seeds, episode, transcript))
                    batch_scores |= self._compute_costly_diagnostics(family, batch, embed, score_samples)

                for name, values in batch_scores.items():
                    extra_scores[name].append(values)
                advance(len(indices))
        scores |= {name: torch.cat(batches).cpu() for name, batches in extra_scores.items()}
        if "calibration" in scores:
            scores["calibration"] = diagnostics.compute_calibration_error(scores["calibration"])
        return scores

    def _create_episode_source(self, family: Family) -> tuple[Callable[[Tensor], Episode], EmbeddingCache | None]:
        """Return a function that samples episodes, and a cache if their inputs are indices into a pool."""
        plan = get_sampling_plan(family, self.split)
        if plan is None or self.learner.traits.mixes_batch_items:
            return partial(family.episodes, self.split), None
        family.validate_split(self.split)
        if self._embedding_cache is None or self._embedding_cache.pool is not plan.pool:
            self._embedding_cache = EmbeddingCache(create_embed_function(self.learner), plan.pool, self._device)

        def sample_indexed_episodes(indices: Tensor) -> Episode:
            return plan.sample_episodes(plan.pool, *family.streams(self.split, indices))

        return sample_indexed_episodes, self._embedding_cache

    def _choose_batch_size(self, family: Family, first_episode: Episode, embed: EmbeddingCache | None) -> int:
        """Return the number of episodes to play at once, after checking that one fits in memory."""
        if self._device.type == "cpu":
            validate_evaluation_memory(self.learner, family, first_episode, embed)
        evidence, query = first_episode.start()
        item = (query.x if embed is None else embed(query.x.to(self._device)))[0, 0]
        if self.learner.traits.mixes_batch_items:
            return 1
        if item.ndim < 2:
            max_item_count = min(_MAX_BATCH_VECTORS, _MAX_BATCH_VECTOR_VALUES // item.numel())
        else:
            max_item_count = BATCH_VALUE_COUNT // item.numel()
        episode_item_count = evidence.x.shape[1] + query.x.shape[1]
        return min(get_max_batch_size(family), max(1, max_item_count // episode_item_count))

    def _compute_costly_diagnostics(
        self, family: Family, batch: _PlayedBatch, embed: EmbeddingCache | None, score_samples: SampleScorer | None
    ) -> dict[str, Tensor]:
        """Score samples from the predictions or, without `score_samples`, replay `batch` with its support reversed."""
        if score_samples is not None:
            stream = Stream.of("samples", batch.seeds).each(batch.episode.key.y.shape[1])
            samples = batch.transcript.predictions[0].sample(stream)
            return score_samples(family, self.split, batch.indices, batch.episode, samples)
        reversed_transcript = play(self.learner, diagnostics.reverse_support(batch.episode), batch.seeds, embed)
        changes = diagnostics.compute_prediction_change(batch.transcript, reversed_transcript, family.spec.targets)
        return {"order": changes}


def compute_baseline_scores(
    family: Family, split: str, episode_count: int, baseline: Learner[Any] | None
) -> Tensor | None:
    """Compute the main metric of uninformed guessing in episodes 0 to `episode_count - 1`.

    Args:
        family: The family at one size.
        split: The split from which episodes are sampled.
        episode_count: The number of episodes.
        baseline: The `random` learner for `family`, or None if it cannot predict the family's targets.

    Returns:
        Shape `episode`, or None without a baseline. An accuracy at a fixed number of ways is exactly `1 / ways`.
    """
    if baseline is None:
        return None
    main_metric = get_metrics(family.spec)[0]
    ways, _ = family.size
    if main_metric is ACCURACY and ways:
        return torch.full((episode_count,), 1 / ways, dtype=torch.float64)
    return Scorer(baseline, split, torch.device("cpu"))(family, episode_count)[main_metric.name]
