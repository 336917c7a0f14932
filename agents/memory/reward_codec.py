"""The codec for rewards, which encodes transitions as tokens and decodes a policy and a value estimate.

A row is the small memory vector that `RowMemory` keeps for one bandit arm or one state-action pair.
"""

from typing import NamedTuple

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from tasksuite.agents.memory.codecs import Codec, SequenceModel, compute_round_indices
from tasksuite.agents.memory.gru import gather_states
from tasksuite.agents.memory.row_memory import ROW_SIZE, KeyIndex, RowMemory
from tasksuite.agents.networks.heads import HeadContext, HeadShape, head_for
from tasksuite.predictions import Categorical, Prediction, Valued
from tasksuite.protocol import Evidence, PackedRounds, Query, Spec
from tasksuite.spaces import Choice, symlog

MAX_ROW_COUNT = 1024  # The most state-action pairs of a tabular environment that uses row memory.
_OUTCOME_SIZE = 3  # reward, done, terminal
_PADDING_KEY = 2**31  # Differs from the key of every state-action pair.


class RewardCodecState(NamedTuple):
    slots: Tensor | None  # task way; the head's output slot for each way, or None without a head
    row_table: Tensor | None = None  # task row (2 ROW_SIZE); each row of memory, followed by its encoding


def supports_row_memory(spec: Spec) -> bool:
    """Return whether the actions are bandit arms, or the environment has at most `MAX_ROW_COUNT` state-action pairs.

    Only then can a learner keep row memory: a separate memory vector for each state-action pair.
    """
    if isinstance(spec.targets, Choice):
        return True
    if isinstance(spec.inputs, Discrete) and isinstance(spec.targets, Discrete):
        return bool(spec.inputs.n * spec.targets.n <= MAX_ROW_COUNT)
    return False


def _encode_outcomes(evidence: Evidence) -> Tensor:
    """Return the symlog reward and the `done` and `terminal` flags, of shape `task item 3`."""
    reward = symlog(evidence.reward)
    return torch.stack([reward, evidence.done.to(reward.dtype), evidence.terminal.to(reward.dtype)], -1)


def _average_tokens_by_round(
    tokens: Tensor, mask: Tensor, token_rounds: Tensor, round_count: int
) -> tuple[Tensor, Tensor]:
    """Average the valid tokens within each round.

    Returns:
        The mean tokens, of shape `task round feature`, and whether each round has a valid token, of shape `task round`.
    """
    weights = mask[..., None].to(tokens.dtype)
    token_sums = tokens.new_zeros(len(mask), round_count, tokens.shape[-1]).index_add(1, token_rounds, tokens * weights)
    token_counts = weights.new_zeros(len(mask), round_count, 1).index_add(1, token_rounds, weights)
    return token_sums / token_counts.clamp(min=1), token_counts[..., 0] > 0


class RewardCodec(Codec):
    """Encodes each time step as one token: its observation, action and outcome, averaged over parallel rollouts.

    With row memory, each state-action pair also has a memory vector (a row) that summarises its outcomes and
    contributes to the action's logit. A bandit arm is represented by its row alone, with no head. A discrete
    observation's embedding must then be followed by its state index, as one more feature.

    Args:
        spec: The family's observation and action spaces.
        embedding_size: The size of an observation's embedding.
        head_shape: The shape of the policy head. `head_shape.features` is also the size of a token.
        row_memory_class: The kind of row memory, or None for none.
    """

    def __init__(
        self, spec: Spec, embedding_size: int, head_shape: HeadShape, row_memory_class: type[RowMemory] | None
    ) -> None:
        super().__init__()
        width = head_shape.features
        has_rows = row_memory_class is not None
        self.embedding_size = embedding_size
        # 0 unless the rows are indexed by state as well as by action.
        self.state_count = int(spec.inputs.n) if has_rows and isinstance(spec.inputs, Discrete) else 0
        self.action_count = int(spec.targets.n) if isinstance(spec.targets, Discrete) else None
        self.head = None if has_rows and isinstance(spec.targets, Choice) else head_for(spec.targets, head_shape)
        row_input_size = _OUTCOME_SIZE if self.state_count else _OUTCOME_SIZE + embedding_size
        self.row_memory = row_memory_class(row_input_size) if row_memory_class else None
        action_size = (self.head.size if self.head else 0) + (ROW_SIZE if has_rows else 0)
        self.step_projection = nn.Linear(2 * embedding_size + action_size + _OUTCOME_SIZE, 2 * width)
        self.critic = nn.Linear(width, 1)
        with torch.no_grad():
            # Larger weights let the few action and outcome features count as much as the many observation features.
            self.step_projection.weight[:, 2 * embedding_size :].normal_(0, 0.5)
            self.critic.weight *= 0.1
        if has_rows:
            self.row_encoder = nn.Sequential(
                nn.Linear(ROW_SIZE, 2 * ROW_SIZE), nn.SiLU(), nn.Linear(2 * ROW_SIZE, ROW_SIZE)
            )
            self.row_query = nn.Linear(width, 2 * ROW_SIZE)
            self.row_query.weight.data *= 0.1
            nn.init.normal_(self.row_query.bias)

    def init_state(self, seeds: Tensor) -> RewardCodecState:
        """Return a state that assigns each task's arms to random outputs of the head, if there is a head."""
        return RewardCodecState(self.head.sample_slots(seeds) if self.head else None)

    def _count_actions(self, items: Evidence | Query) -> int:
        return self.action_count or items.ways.shape[1]

    def _compute_row_offsets(self, items: Evidence | Query) -> Tensor:
        """Return the index in the row table of each item's (state, action 0) pair, of shape `task item`.

        The row table holds one memory vector per state-action pair, ordered by state and then by action.
        """
        if self.state_count:
            return items.x[..., -1].long() * self._count_actions(items)
        return torch.zeros_like(items.mask, dtype=torch.int64)

    def _compute_action_keys(self, query: Query) -> Tensor:
        """Return the index in the row table of every action in each query's state, of shape `task query action`.

        The row table holds one memory vector per state-action pair.
        """
        row_offsets = self._compute_row_offsets(query)
        return row_offsets[..., None] + torch.arange(self._count_actions(query), device=row_offsets.device)

    def _encode_row_inputs(self, evidence: Evidence) -> Tensor:
        """Return the input with which each transition updates the memory vector of its state-action pair.

        It holds the reward and the end flags, and also the observation unless each discrete state has its own vectors.
        """
        outcomes = _encode_outcomes(evidence)
        return outcomes if self.state_count else torch.cat([outcomes, evidence.x], -1)

    def _encode_transitions(self, slots: Tensor | None, evidence: Evidence, row_encodings: Tensor | None) -> Tensor:
        """Encode each transition (observation, action, reward, end flags) as a token, of shape `task item feature`.

        `slots`, of shape `task way`, maps each arm to an output of the head. `row_encodings` holds the encoded memory
        vector of each transition's state-action pair, or None if the learner keeps no such vectors.
        """
        observations = evidence.x[..., : self.embedding_size]
        next_observations = evidence.after[..., : self.embedding_size]
        parts = [observations, next_observations - observations]
        if self.head:
            parts.append(self.head.encode(evidence.y, HeadContext(evidence.ways, slots)))
        if row_encodings is not None:
            parts.append(row_encodings)
        parts.append(_encode_outcomes(evidence))
        values, gates = self.step_projection(torch.cat(parts, -1)).chunk(2, -1)
        # The product associates an action with the change of observation and the reward that it caused.
        return torch.addcmul(values, values, gates)

    def _update_rows(self, row_table: Tensor | None, evidence: Evidence) -> tuple[Tensor, Tensor]:
        """Update the memory row of each transition's state-action pair, one transition at a time.

        Returns:
            The new table, and the encoding of each transition's row after its update, of shape `task item ROW_SIZE`.
        """
        assert self.row_memory is not None
        task_count = len(evidence.mask)
        row_inputs = self._encode_row_inputs(evidence)
        keys = self._compute_row_offsets(evidence) + evidence.y
        if row_table is None:
            empty_row = row_inputs.new_zeros(ROW_SIZE)
            row_count = max(self.state_count, 1) * self._count_actions(evidence)
            row_table = torch.cat([empty_row, self.row_encoder(empty_row)]).expand(task_count, row_count, -1)
        row_table = row_table.clone()
        task_indices = torch.arange(task_count, device=keys.device)
        encodings = []
        for row_input, key, is_valid in zip(row_inputs.unbind(1), keys.unbind(1), evidence.mask.unbind(1), strict=True):
            old_entry = row_table[task_indices, key]
            row = self.row_memory.step(row_input, old_entry[:, :ROW_SIZE])
            encoding = self.row_encoder(row)
            row_table[task_indices, key] = torch.where(is_valid[:, None], torch.cat([row, encoding], -1), old_entry)
            encodings.append(encoding)
        if not encodings:
            return row_table, row_inputs.new_zeros(task_count, 0, ROW_SIZE)
        return row_table, torch.stack(encodings, 1)

    def encode_evidence(self, state: RewardCodecState, evidence: Evidence) -> tuple[Tensor, Tensor, RewardCodecState]:
        """Encode one time step as a token, averaged over parallel rollouts, and update the per-action memory."""
        row_encodings = None
        if self.row_memory:
            row_table, row_encodings = self._update_rows(state.row_table, evidence)
            state = state._replace(row_table=row_table)
        tokens = self._encode_transitions(state.slots, evidence, row_encodings)
        mask = evidence.mask
        if mask.shape[1] <= 1:
            return tokens, mask, state
        rollout_weights = mask / mask.sum(1, keepdim=True).clamp(min=1)
        return rollout_weights[:, None].to(tokens.dtype) @ tokens, mask.any(1, keepdim=True), state

    def _compute_policy(
        self, slots: Tensor | None, features: Tensor, query: Query, action_encodings: Tensor | None
    ) -> Prediction:
        """Return the action distribution and the value estimate of each query, from the memory's output `features`.

        `slots`, of shape `task way`, maps each arm to an output of the head. `action_encodings`, of shape `task query
        action ROW_SIZE`, holds the encoded memory vector of each action in the query's state, or None if the learner
        keeps no such vectors.
        """
        value = self.critic(features)[..., 0]
        policy = self.head(features, HeadContext(query.ways, slots)) if self.head else None
        if action_encodings is not None:
            logit_query, value_query = self.row_query(features).chunk(2, -1)
            logits = (action_encodings * logit_query[:, :, None]).sum(-1)
            action_values = (action_encodings * value_query[:, :, None]).sum(-1)
            policy = Categorical(logits + policy.logits) if policy else Categorical.among(logits, query.ways)
            value = value + (policy.logits.detach().softmax(-1) * action_values).sum(-1)
        assert policy is not None
        return Valued(policy, value)

    def decode_features(self, state: RewardCodecState, features: Tensor, query: Query) -> Prediction:
        """Return the policy and the value of each query, from `features` and any memory vectors of its actions."""
        action_encodings = None
        if state.row_table is not None:
            action_encodings = gather_states(state.row_table, self._compute_action_keys(query))[..., ROW_SIZE:]
        return self._compute_policy(state.slots, features, query, action_encodings)

    def _unroll_rows(self, rounds: PackedRounds, token_rounds: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the successive values of every state-action pair's memory row, for all `rounds` in one pass.

        Returns:
            The encoding of each transition's row after its update, of shape `task item ROW_SIZE`, and that of each
            action's row at the time of each query, of shape `task query action ROW_SIZE`.
        """
        assert self.row_memory is not None
        evidence = rounds.evidence
        device = token_rounds.device
        keys = torch.where(evidence.mask, self._compute_row_offsets(evidence) + evidence.y, _PADDING_KEY)
        key_index = KeyIndex(keys)
        previous_indices = key_index.find_latest(keys, torch.arange(len(token_rounds), device=device))
        rows = self.row_memory.run_sequence(self._encode_row_inputs(evidence), keys, previous_indices)
        encodings = self.row_encoder(rows)
        query_rounds = compute_round_indices(rounds.query_lengths, device)
        visible_counts = torch.searchsorted(token_rounds, query_rounds, right=True)[:, None]
        latest_indices = key_index.find_latest(self._compute_action_keys(rounds.query), visible_counts)
        return encodings[:, 1:], gather_states(encodings, latest_indices)

    def unroll(self, seeds: Tensor, rounds: PackedRounds, sequence_model: SequenceModel) -> Prediction:
        """Predict the actions of all `rounds` in one call of `sequence_model`, with one token per time step."""
        slots = self.init_state(seeds).slots
        token_rounds = compute_round_indices(rounds.evidence_lengths, seeds.device)
        row_encodings = action_encodings = None
        if self.row_memory:
            row_encodings, action_encodings = self._unroll_rows(rounds, token_rounds)
        tokens = self._encode_transitions(slots, rounds.evidence, row_encodings)
        mask = rounds.evidence.mask
        if max(rounds.evidence_lengths) > 1:
            round_count = len(rounds.evidence_lengths)
            tokens, mask = _average_tokens_by_round(tokens, mask, token_rounds, round_count)
            token_rounds = torch.arange(round_count, device=seeds.device)
        features = sequence_model(tokens, mask, token_rounds)
        return self._compute_policy(slots, features, rounds.query, action_encodings)
