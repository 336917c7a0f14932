"""Codecs, which encode evidence as tokens for a sequence learner and decode its features as predictions."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tasksuite.agents.networks.heads import Head, HeadContext
from tasksuite.predictions import Prediction
from tasksuite.protocol import Evidence, PackedRounds, Query

# Maps tokens (`task token feature`), their mask (`task token`) and their round indices (`token`) to the features of
# every query (`task query feature`).
SequenceModel = Callable[[Tensor, Tensor, Tensor], Tensor]
# Joins input embeddings and label embeddings, both `task item feature`, into tokens.
BindFunction = Callable[[Tensor, Tensor], Tensor]


def compute_round_indices(round_lengths: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the index of the round that each item belongs to, from the number of items in each round."""
    if len(round_lengths) == 1:
        return torch.zeros(round_lengths, dtype=torch.int64, device=device)
    round_indices = [index for index, length in enumerate(round_lengths) for _ in range(length)]
    return torch.tensor(round_indices, dtype=torch.int64).to(device, non_blocking=True)


class Codec(nn.Module, ABC):
    """The part of a sequence learner that depends on the kind of feedback, labels or rewards."""

    head: Head | None

    @abstractmethod
    def init_state(self, seeds: Tensor) -> Any:
        """Return the codec's part of the task state before any evidence. `seeds` has one integer per task."""

    @abstractmethod
    def encode_evidence(self, state: Any, evidence: Evidence) -> tuple[Tensor, Tensor, Any]:
        """Encode one round of evidence.

        Returns:
            The tokens, of shape `task token feature`; their mask, of shape `task token`; and the updated state.
        """

    @abstractmethod
    def decode_features(self, state: Any, features: Tensor, query: Query) -> Prediction:
        """Return the prediction for `query` from the memory's output `features`, of shape `task query feature`."""

    @abstractmethod
    def unroll(self, seeds: Tensor, rounds: PackedRounds, sequence_model: SequenceModel) -> Prediction:
        """Encode the evidence of all `rounds` as tokens, call `sequence_model` once, and predict every query."""


class LabelCodec(Codec):
    """Encodes each example as one token, which combines its input embedding with the embedding of its label.

    The state is the head's assignment of ways to output slots, of shape `task way`.

    Args:
        head: The output head, which also encodes targets as vectors.
        embedding_size: The size of an input embedding, and of a label embedding.
        bind: Joins the two embeddings into a token.
        takes_unlabelled: Whether unlabelled items become tokens, with a label embedding of zero.
    """

    head: Head

    def __init__(self, head: Head, embedding_size: int, bind: BindFunction, takes_unlabelled: bool) -> None:
        super().__init__()
        self.head = head
        self.label_embedding = nn.Linear(head.size, embedding_size)
        self.embedding_size = embedding_size
        self.bind = bind
        self.takes_unlabelled = takes_unlabelled
        nn.init.orthogonal_(self.label_embedding.weight, gain=embedding_size**0.5)

    def init_state(self, seeds: Tensor) -> Tensor:
        """Return a random assignment of each task's classes to the head's outputs, of shape `task way`."""
        return self.head.sample_slots(seeds)

    def encode_evidence(self, state: Tensor, evidence: Evidence) -> tuple[Tensor, Tensor, Tensor]:
        # Any features after the embedding are raw inputs, for a head that predicts a change to its input.
        x, carried_inputs = evidence.x.tensor_split([self.embedding_size], -1)
        encoded_targets = self.head.encode(evidence.y, HeadContext(evidence.ways, state, carried_inputs))
        label_embeddings = torch.where(evidence.unlabelled[..., None], 0, self.label_embedding(encoded_targets))
        token_mask = evidence.mask | (evidence.unlabelled & self.takes_unlabelled)
        return self.bind(x, label_embeddings), token_mask, state

    def decode_features(self, state: Tensor, features: Tensor, query: Query) -> Prediction:
        carried_inputs = query.x[..., self.embedding_size :]
        return self.head(features, HeadContext(query.ways, state, carried_inputs))

    def unroll(self, seeds: Tensor, rounds: PackedRounds, sequence_model: SequenceModel) -> Prediction:
        tokens, token_mask, slots = self.encode_evidence(self.init_state(seeds), rounds.evidence)
        token_rounds = compute_round_indices(rounds.evidence_lengths, seeds.device)
        return self.decode_features(slots, sequence_model(tokens, token_mask, token_rounds), rounds.query)
