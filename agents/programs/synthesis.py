"""Neural program synthesis (Bunel et al. 2018)."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from tasksuite.agents.networks.encoders import EncoderOptions, create_encoder
from tasksuite.agents.networks.heads import NETWORK_REQUIREMENTS, HeadContext, HeadShape, head_for
from tasksuite.agents.networks.layers import create_mlp
from tasksuite.agents.programs.program_learner import (
    MAX_PROGRAM_COUNT,
    ProgramLearner,
    split_examples_by_task,
    stack_programs,
)
from tasksuite.options import Count
from tasksuite.predictions import Categorical
from tasksuite.protocol import Evidence, Key, PackedRounds, Spec

_MAX_BATCH_HYPOTHESES = 2**12  # The total size of the beams of the tasks that are decoded together.


class Beam(NamedTuple):
    tokens: Tensor  # task hypothesis token; it begins with token 0, which is not part of the program
    log_probs: Tensor  # task hypothesis
    depths: Tensor  # task hypothesis; the nesting depth, which is negative once the program has ended
    hidden: Tensor  # task hypothesis width


class ProgramSynthesis(ProgramLearner):
    """Neural program synthesis by beam search, filtered for consistency with the support (Bunel et al. 2018).

    It is trained with supervision on each task's true program, so its results are marked `taught`.

    Departures from the paper:

    - A token is an opcode: a whole action or the opening of a block. The encoder is that of the other learners.
    - The input-output pairs are pooled once, before one GRU. The paper runs an LSTM per pair, and pools at every token.
    - It is trained by maximum likelihood alone, and predicts only with a program consistent with the whole support.
    """

    @dataclass(frozen=True)
    class Options(EncoderOptions):
        width: Count = 256
        """Size of the embeddings and of the decoder's hidden state."""
        beam: Annotated[int, Field(ge=1, le=_MAX_BATCH_HYPOTHESES)] = 64
        """Beam width: the number of programs decoded for each task."""
        longest: Count = 32
        """Maximum length of a decoded program, in tokens."""

    requirements = ProgramLearner.requirements & NETWORK_REQUIREMENTS
    taught = True
    options: Options
    depth_changes: Tensor  # vocabulary; what each token adds to the nesting depth

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        width = options.width
        vocabulary_size = len(self.language.nesting)
        self.encoder, feature_count = create_encoder(spec.inputs, options.backbone, options.finetune)
        self.target_head = head_for(spec.targets, HeadShape(1)).requires_grad_(False)  # It only encodes targets.
        self.pair_encoder = create_mlp(feature_count + self.target_head.size, width, width)
        self.specification_encoder = create_mlp(2 * width, width, 2 * width)
        self.token_embedding = nn.Embedding(vocabulary_size, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.out = nn.Linear(width, vocabulary_size)
        self.register_buffer("depth_changes", torch.tensor(self.language.nesting), persistent=False)

    def _encode_specification(self, support: Evidence) -> tuple[Tensor, Tensor]:
        """Return the decoder's initial state and the context added to its every input, both of shape `task width`."""
        batch_shape = support.mask.shape
        flat_x = support.x.flatten(0, 1)
        carried_inputs = self.target_head.extract_carried_inputs(flat_x).unflatten(0, batch_shape)
        encoded_targets = self.target_head.encode(support.y, HeadContext(support.ways, x=carried_inputs))
        encoded_inputs = self.encoder(flat_x).unflatten(0, batch_shape)
        mask = support.mask[..., None]
        pair_encodings = torch.where(mask, self.pair_encoder(torch.cat([encoded_inputs, encoded_targets], -1)), 0)
        mean_pooled = pair_encodings.sum(1) / mask.sum(1).clamp(min=1)
        max_pooled = nn.functional.pad(pair_encodings, (0, 0, 0, 1)).amax(1)  # The zero row allows an empty support.
        hidden, context = self.specification_encoder(torch.cat([mean_pooled, max_pooled], -1)).chunk(2, -1)
        return hidden.tanh(), context

    def training_loss(self, seeds: Tensor, rounds: PackedRounds, key: Key) -> Tensor:
        """Return the negative log-likelihood of each task's true program, under teacher forcing."""
        tokens = key.y[:, 0].long()  # task token
        hidden, context = self._encode_specification(rounds.evidence)
        previous_tokens = nn.functional.pad(tokens[:, :-1], (1, 0))
        states, _ = self.gru(self.token_embedding(previous_tokens) + context[:, None], hidden[None].contiguous())
        depth_changes = self.depth_changes[tokens]
        is_in_program = depth_changes.cumsum(1) - depth_changes >= 0
        return -torch.where(is_in_program, Categorical(self.out(states)).log_prob(tokens), 0).sum(1)

    def _extend_beam(self, beam: Beam, context: Tensor, padding_log_probs: Tensor) -> Beam:
        """Append one token to every hypothesis, and keep the most likely. Finished ones use `padding_log_probs`."""
        is_active = beam.depths >= 0
        inputs = (self.token_embedding(beam.tokens[..., -1]) + context[:, None])[is_active]
        hidden = beam.hidden.clone()
        _, active_hidden = self.gru(inputs[:, None], hidden[is_active][None])
        hidden[is_active] = active_hidden[0]
        token_log_probs = torch.where(is_active[..., None], self.out(hidden).log_softmax(-1), padding_log_probs)
        candidate_log_probs = (beam.log_probs[..., None] + token_log_probs).flatten(1)  # task (hypothesis vocabulary)
        log_probs, candidate_indices = candidate_log_probs.topk(min(self.options.beam, candidate_log_probs.shape[1]))
        parent_indices = candidate_indices // len(self.depth_changes)
        next_tokens = candidate_indices % len(self.depth_changes)
        task_indices = torch.arange(len(hidden), device=hidden.device)[:, None]
        return Beam(
            tokens=torch.cat([beam.tokens[task_indices, parent_indices], next_tokens[..., None]], -1),
            log_probs=log_probs,
            depths=beam.depths[task_indices, parent_indices] + self.depth_changes[next_tokens],
            hidden=hidden[task_indices, parent_indices],
        )

    def _run_beam_search(self, hidden: Tensor, context: Tensor) -> Tensor:
        """Return programs of shape `task beam token`, most likely first. An unfinished program is all zeros."""
        zeros = torch.zeros(len(hidden), 1, dtype=torch.int64, device=hidden.device)
        beam = Beam(tokens=zeros[..., None], log_probs=zeros.to(hidden.dtype), depths=zeros, hidden=hidden[:, None])
        vocabulary = torch.arange(len(self.depth_changes), device=hidden.device)
        padding_log_probs = torch.where(vocabulary == 0, 0, -torch.inf)
        for _ in range(self.options.longest):
            beam = self._extend_beam(beam, context, padding_log_probs)
            if (beam.depths < 0).all():
                break
        programs = beam.tokens[..., 1:] * (beam.depths < 0)[..., None]
        padding = (0, self.options.longest - programs.shape[2], 0, self.options.beam - programs.shape[1])
        return nn.functional.pad(programs, padding).to(torch.uint8)

    def find_programs(self, support: Evidence) -> Tensor:
        hidden, context = self._encode_specification(support)
        batch_size = max(1, _MAX_BATCH_HYPOTHESES // self.options.beam)
        batches = zip(hidden.split(batch_size), context.split(batch_size), strict=True)
        beams = torch.cat([self._run_beam_search(*batch) for batch in batches]).cpu()
        programs_by_task = []
        for candidates, x, y in zip(beams, *split_examples_by_task(support), strict=True):
            indices = self.language.find_consistent_programs(candidates, x, y, MAX_PROGRAM_COUNT)
            programs_by_task.append(list(candidates[indices]))
        return stack_programs(programs_by_task)
