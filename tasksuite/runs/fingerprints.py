"""Learner-independent rounds of a family's episodes, and a short hash that identifies them."""

from hashlib import sha256

import torch

from tasksuite.protocol import Family, Indices, Round
from tasksuite.protocol.runner import play
from tasksuite.runs import factory
from tasksuite.wrappers.active import ActiveEpisode

_EPISODE_COUNT = 4
_HASHED_EVIDENCE_FIELD_COUNT = 6  # The later fields are omitted: an action's outcome appears in the next query.


def collect_rounds(family: Family, split: str, indices: Indices) -> list[Round]:
    """Return the rounds of the episodes at `indices`, without a trained learner.

    Any actions come from a random policy that is seeded by the episode's index. For an active-learning episode, the
    result is one round in which every candidate has its label.
    """
    episode = family.episodes(split, indices)
    if isinstance(episode, Round):
        return [episode]
    if isinstance(episode, ActiveEpisode):
        return [episode.full_round]
    return play(factory.learner("random", family), episode, torch.as_tensor(indices)).rounds


def compute_fingerprint(family: Family, split: str) -> str:
    """Return a 12-digit hash of the first episodes of `split`.

    Values are rounded to multiples of 1/16, so that floating-point differences between machines do not change it.
    """
    digest = sha256()  # Incremental, because the episodes may be large.
    for support, query, key in collect_rounds(family, split, range(_EPISODE_COUNT)):
        for tensor in (*support[:_HASHED_EVIDENCE_FIELD_COUNT], *query, *key):
            digest.update(repr(tuple(tensor.shape)).encode())
            digest.update((tensor.double() * 16).round().long().contiguous().numpy().tobytes())
    return digest.hexdigest()[:12]
