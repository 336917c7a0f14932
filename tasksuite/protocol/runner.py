"""The loop that plays a learner against an episode, the embedding of inputs, and the training loss."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from types import MappingProxyType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tasksuite.core.rng import Stream
from tasksuite.core.torch_compat import tree_map_only
from tasksuite.predictions import Prediction, validate_prediction
from tasksuite.protocol.learner import Learner
from tasksuite.protocol.learner_capabilities import get_preprocessor, give_privileged_info
from tasksuite.protocol.messages import (
    Episode,
    Evidence,
    Key,
    PackedRounds,
    PrivilegedEpisode,
    Query,
    Round,
    SelectionEpisode,
)


class Transcript(NamedTuple):
    """The record of a played episode.

    Attributes:
        rounds: The evidence, query and key of each round, before embedding.
        predictions: The learner's prediction in each round.
        adaptation_round_count: The number of leading rounds that are excluded from the score.
        scores: Any additional scores that the episode returned, each of shape `task`.
        action_masks: The `Step.action_mask` of each round.
    """

    rounds: list[Round]
    predictions: list[Prediction]
    adaptation_round_count: int = 0
    scores: Mapping[str, Tensor] = MappingProxyType({})
    action_masks: Sequence[Tensor | None] = ()

    def get_batch_slices(self) -> list[slice]:
        """Return the slice of `rounds` for each batch of parallel rollouts."""
        boundaries = [index for index, round_ in enumerate(self.rounds) if index and round_.support.ends_batch()]
        return list(map(slice, [0, *boundaries], [*boundaries, len(self.rounds)], strict=True))


def map_tensors[Tree](function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """Return a copy of nested tuples, lists and dicts with `function` applied to every tensor."""
    return tree_map_only(Tensor, function, tree)


def map_items(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply `function`, which takes a batch of shape `item ...`, to `x` of shape `task item ...`."""
    result = function(x.flatten(0, 1))
    return result.reshape(*x.shape[:2], *result.shape[1:])


def create_preprocess_function(learner: Learner[Any]) -> Callable[[Tensor], Tensor]:
    """Return a function that preprocesses a family's inputs, of shape `item ...`, for `learner.embed`."""
    preprocessor = get_preprocessor(learner)
    if preprocessor is None:
        return lambda x: x

    def preprocess_items(x: Tensor) -> Tensor:
        if len(x):
            return preprocessor.preprocess(x)
        # A preprocessor needs at least one item, so a dummy item determines the shape of the empty result.
        return preprocessor.preprocess(x.new_zeros(1, *x.shape[1:]))[:0]

    return preprocess_items


def create_embed_function(learner: Learner[Any]) -> Callable[[Tensor], Tensor]:
    """Return a function that preprocesses and embeds inputs of shape `item ...` for `observe` and `predict`."""
    preprocess = create_preprocess_function(learner)
    return lambda x: learner.embed(preprocess(x))


def embed_items(learner: Learner[Any], x: Tensor) -> Tensor:
    """Preprocess and embed inputs of shape `task item ...` as one batch."""
    return map_items(create_embed_function(learner), x)


def embed_task_batches[Message: (Evidence, Query)](embed: Callable[[Tensor], Tensor], message: Message) -> Message:
    """Embed the valid inputs of each task in a separate call of `embed`, and give padding zero embeddings.

    `embed` takes a batch of shape `item ...`.
    """
    valid_mask = message.mask | message.unlabelled if isinstance(message, Evidence) else message.mask

    def embed_task(x: Tensor, is_valid: Tensor) -> Tensor:
        if is_valid.all() or not is_valid.any():
            return embed(x)
        features = embed(x[is_valid])
        return features.new_zeros(len(x), *features.shape[1:]).index_put((is_valid,), features)

    return message.with_inputs(lambda x: torch.stack(list(map(embed_task, x, valid_mask, strict=True))))


def embed_inputs[Message: (Evidence, Query)](
    learner: Learner[Any], message: Message, embed: Callable[[Tensor], Tensor] | None = None
) -> Message:
    """Return a copy of `message`, an `Evidence` or a `Query`, with embedded inputs.

    If `embed` is given, it replaces the learner's encoder, and takes inputs of shape `task item ...`.
    """
    if embed is None and learner.traits.mixes_batch_items:
        return embed_task_batches(create_embed_function(learner), message)
    return message.with_inputs(embed or partial(embed_items, learner))


def embed_round(learner: Learner[Any], round_: Round) -> Round:
    """Return the round with embedded support and query inputs."""
    return Round(embed_inputs(learner, round_.support), embed_inputs(learner, round_.query), round_.key)


def _cache_by_identity(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lru_cache(maxsize=16)(function)  # A tensor hashes by identity.


def play(
    learner: Learner[Any],
    episode: Episode,
    seeds: Tensor | None = None,
    embed: Callable[[Tensor], Tensor] | None = None,
) -> Transcript:
    """Play every round of an episode. The learner receives evidence and queries, and never a key.

    Args:
        learner: The learner.
        episode: A batch of tasks, from `Family.episodes`.
        seeds: One integer per task, on the learner's device, which seeds all of the learner's sampling. The default is
            0, 1, 2, ... on the CPU.
        embed: Maps inputs of shape `task item ...` to embeddings in place of the learner's encoder, for example from a
            cache.

    Returns:
        The rounds and the learner's predictions.

    Raises:
        UsageError: If `learner.predict` returns a tensor instead of a distribution.
    """
    embeds_tasks_separately = embed is None and learner.traits.mixes_batch_items
    embed = embed or partial(map_items, create_embed_function(learner))
    evidence, query = episode.start()
    if seeds is None:
        seeds = torch.arange(len(query.x))
    if isinstance(episode, SelectionEpisode):
        episode = episode.select_labels(learner, seeds, embed)
        evidence, query = episode.start()

    state = learner.init(seeds)
    if learner.privileged:
        state = give_privileged_info(learner, state, cast(PrivilegedEpisode, episode).get_privileged_info())

    # One observation occurs as `Query.x`, `Evidence.after` and `Evidence.x`. It is transferred and embedded once.
    move_to_device = _cache_by_identity(lambda tensor: tensor.to(seeds.device))
    cached_embed = None if embeds_tasks_separately else _cache_by_identity(embed)
    rounds: list[Round] = []
    predictions: list[Prediction] = []
    action_masks: list[Tensor | None] = []
    adaptation_round_count = 0
    while True:
        if not seeds.is_cpu:
            evidence, query = map_tensors(move_to_device, (evidence, query))
        visible_evidence = evidence if learner.takes_unlabelled else evidence.without_unlabelled()
        state = learner.observe(state, embed_inputs(learner, visible_evidence, cached_embed))
        prediction = validate_prediction(learner.predict(state, embed_inputs(learner, query, cached_embed)))
        step = episode.step(prediction, Stream.of(f"round {len(rounds)}", seeds))

        key = step.key if seeds.is_cpu else map_tensors(move_to_device, step.key)
        rounds.append(Round(evidence, query, key))
        predictions.append(prediction)
        action_masks.append(step.action_mask)
        adaptation_round_count += step.practice
        if step.following is None:
            return Transcript(rounds, predictions, adaptation_round_count, step.scores, action_masks)
        evidence, query = step.following


def compute_training_loss(learner: Learner[Any], rounds: Sequence[Round], seeds: Tensor) -> Tensor:
    """Compute `learner.training_loss` on recorded rounds.

    Args:
        learner: The learner.
        rounds: Rounds whose inputs are already embedded.
        seeds: One integer per task.

    Returns:
        The scalar mean over tasks.
    """
    keys = [round_.key for round_ in rounds]
    key = keys[0] if len(keys) == 1 else Key(*(torch.cat(tensors, 1) for tensors in zip(*keys, strict=True)))
    return learner.training_loss(seeds, PackedRounds.from_rounds(rounds), key).mean()
