"""Base classes of the sequence learners, which combine an input encoder, a codec and a memory of tokens."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from tasksuite.agents.memory.codecs import BindFunction, Codec, LabelCodec, compute_round_indices
from tasksuite.agents.memory.reward_codec import RewardCodec, supports_row_memory
from tasksuite.agents.memory.row_memory import RowMemory
from tasksuite.agents.networks.encoders import EncoderOptions, create_encoder
from tasksuite.agents.networks.heads import NETWORK_REQUIREMENTS, HeadShape, head_for
from tasksuite.core.errors import UsageError
from tasksuite.core.option_usage import Unused, Usage
from tasksuite.options import Count, Natural
from tasksuite.predictions import Prediction
from tasksuite.protocol import Evidence, Learner, PackedRounds, Query, Spec
from tasksuite.protocol.learner import Requirements
from tasksuite.protocol.pixels import Pixels


@dataclass(frozen=True)
class SequenceOptions(EncoderOptions):
    """The options that all sequence learners have."""

    width: Count = 128
    """Size of a token and of the hidden state."""
    max_ways: Count = 64
    """Maximum number of ways, which is the number of outputs of the head. Each task assigns its ways to random outputs,
    so training with few ways trains all of them."""
    mixture: Natural = 0
    """Number of Gaussian mixture components for real-valued targets. 0 fixes the variance, giving squared error."""
    rows: bool = True
    """Whether each bandit arm, or each state-action pair of a tabular environment, has its own row of memory."""
    remember: bool = True
    """Whether to use the evidence. False gives the same network without adaptation, as an ablation."""


class SequenceState(NamedTuple):
    memory: Any
    codec_state: Any


class SequenceLearner[Memory](Learner[SequenceState]):
    """A learner whose codec encodes labels or rewards as tokens, and whose subclass stores them in a `Memory`.

    Args:
        spec: The family's spaces and feedback.
        options: The learner's options.
        embedding_size: The size of an input's embedding.
        bind: Joins an input's embedding and its label's embedding into a token.
        row_memory_class: The kind of row memory to use where `options.rows` applies.
    """

    requirements = (
        Requirements("targets other than images", condition=lambda spec: not isinstance(spec.targets, Pixels))
        & NETWORK_REQUIREMENTS
    )
    second_derivatives = False  # Neither `run_linked_gru` nor fused attention has a second derivative.
    input_adapters = ("encoder", "input_projection", "reward_codec")
    output_adapters = ("label_codec", "reward_codec")

    def __init__(
        self,
        spec: Spec,
        options: SequenceOptions,
        embedding_size: int,
        bind: BindFunction,
        row_memory_class: type[RowMemory],
    ) -> None:
        super().__init__(spec, options)
        self.embedding_size = embedding_size
        self.encoder, feature_count = create_encoder(spec.inputs, options.backbone, options.finetune)
        self.input_projection = nn.Sequential(nn.Linear(feature_count, embedding_size), nn.LayerNorm(embedding_size))
        head_shape = HeadShape(options.width, options.max_ways, options.mixture)
        self.reward_codec: RewardCodec | None = None
        self.label_codec: LabelCodec | None = None
        if spec.feedback == "rewards":
            uses_rows = options.rows and supports_row_memory(spec)
            self.reward_codec = RewardCodec(spec, embedding_size, head_shape, row_memory_class if uses_rows else None)
        else:
            head = head_for(spec.targets, head_shape)
            self.label_codec = LabelCodec(head, embedding_size, bind, self.takes_unlabelled)
        self.max_ways = self.codec.head.max_ways if self.codec.head else None

    def find_unused_options(self, usage: Usage) -> Iterator[Unused]:
        if self.codec.head is None:
            yield Unused("max_ways", "mixture", reason="with learner.rows, each arm has a row of memory and no head")
        else:
            yield self.codec.head.find_unused_shape_options("max_ways", "mixture")
        if self.spec.feedback != "rewards" or not supports_row_memory(self.spec):
            yield Unused("rows", reason="it applies only to rewards, with arms or with discrete states and actions")

    @property
    def codec(self) -> Codec:
        """The module that encodes this learner's labels or rewards as tokens, and decodes features to predictions."""
        codec = self.reward_codec or self.label_codec
        assert codec is not None
        return codec

    @abstractmethod
    def init_memory(self, seeds: Tensor) -> Memory:
        """Return an empty memory for each task. `seeds` has one integer per task."""

    @abstractmethod
    def write_memory(self, memory: Memory, tokens: Tensor, mask: Tensor) -> Memory:
        """Return `memory` with the valid tokens added.

        Args:
            memory: The memory so far.
            tokens: Shape `task token feature`.
            mask: Shape `task token`: True where valid.
        """

    @abstractmethod
    def read_memory(self, memory: Memory, x: Tensor) -> Tensor:
        """Map query embeddings `x`, of shape `task query embedding_size`, to features of shape `task query width`."""

    @abstractmethod
    def unroll_memory(
        self, memory: Memory, tokens: Tensor, mask: Tensor, token_rounds: Tensor, x: Tensor, query_rounds: Tensor
    ) -> Tensor:
        """Write and read all rounds at once. A query sees only the tokens of its own round and of earlier rounds.

        Args:
            memory: The memory before the first round.
            tokens: Shape `task token feature`.
            mask: Shape `task token`: True where valid.
            token_rounds: Shape `token`: the round index of each token, in ascending order.
            x: Shape `task query embedding_size`.
            query_rounds: Shape `query`: the round index of each query, in ascending order.

        Returns:
            Shape `task query width`, equal to alternating `write_memory` and `read_memory` round by round.
        """

    def embed(self, x: Tensor) -> Tensor:
        """Encode and project the inputs, and append any raw input values that the output head or the memory needs."""
        if self.label_codec:
            return self.label_codec.head.append_carried_inputs(self.input_projection(self.encoder(x)), x)
        space = self.spec.inputs
        if not (self.reward_codec and self.reward_codec.state_count and isinstance(space, Discrete)):
            return self.input_projection(self.encoder(x))
        # Embed each discrete state once, and append its index, which selects the memory of its state-action pairs.
        state_indices = torch.arange(self.reward_codec.state_count, device=x.device)
        state_embeddings = self.input_projection(self.encoder(state_indices + int(space.start)))
        return torch.cat([state_embeddings, state_indices[:, None]], 1).index_select(0, x - int(space.start))

    def init(self, seeds: Tensor) -> SequenceState:
        return SequenceState(self.init_memory(seeds), self.codec.init_state(seeds))

    def _mask_ignored_evidence(self, evidence: Evidence) -> Evidence:
        """Return `evidence` with every item masked if `options.remember` is False, and otherwise unchanged."""
        if self.options.remember:
            return evidence
        empty_mask = torch.zeros_like(evidence.mask)
        return evidence._replace(mask=empty_mask, unlabelled=empty_mask)

    def observe(self, state: SequenceState, evidence: Evidence) -> SequenceState:
        tokens, mask, codec_state = self.codec.encode_evidence(state.codec_state, self._mask_ignored_evidence(evidence))
        memory = self.write_memory(state.memory, tokens, mask) if mask.shape[1] else state.memory
        return SequenceState(memory, codec_state)

    def predict(self, state: SequenceState, query: Query) -> Prediction:
        features = self.read_memory(state.memory, query.x[..., : self.embedding_size])
        return self.codec.decode_features(state.codec_state, features, query)

    def unroll(self, seeds: Tensor, rounds: PackedRounds) -> Prediction:
        rounds = rounds._replace(evidence=self._mask_ignored_evidence(rounds.evidence))
        sequence_model = partial(
            self.unroll_memory,
            self.init_memory(seeds),
            x=rounds.query.x[..., : self.embedding_size],
            query_rounds=compute_round_indices(rounds.query_lengths, seeds.device),
        )
        return self.codec.unroll(seeds, rounds, sequence_model)


def _concatenate_embeddings(x: Tensor, label_embeddings: Tensor) -> Tensor:
    return torch.cat([x, label_embeddings], -1)


class PairedTokenLearner[Memory](SequenceLearner[Memory]):
    """A sequence learner whose token is an input's embedding followed by its label's, each of half the width.

    Raises:
        UsageError: If `options.width` is odd.
    """

    def __init__(self, spec: Spec, options: SequenceOptions, row_memory_class: type[RowMemory]) -> None:
        if options.width % 2:
            raise UsageError(
                f"learner.width must be even, because half of a token holds its label; got {options.width}."
            )
        half_width = options.width // 2
        super().__init__(spec, options, half_width, _concatenate_embeddings, row_memory_class)
        self.missing_label_embedding = nn.Parameter(torch.zeros(half_width))
        if self.label_codec and self.max_ways:
            # The head starts as the inverse of the label embedding, applied to the second half of a token.
            label_weight = self.label_codec.label_embedding.weight.data
            self.label_codec.head.out.weight.data = nn.functional.pad(label_weight.T * 4 / half_width, (half_width, 0))

    def create_query_tokens(self, x: Tensor) -> Tensor:
        """Return tokens of shape `task query width`: the query embeddings `x`, and a learned missing-label vector."""
        return _concatenate_embeddings(x, self.missing_label_embedding.expand_as(x))
