"""Turns evidence into the batches of MAML's inner loop, and so selects its supervised or policy-gradient loss.

Both losses are `-sum(weight * log_prob(y))`. A batch holds the weights in `reward`: 1 for a label, and the advantage
for an action.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from gymnasium.spaces import Space

from tasksuite.agents.gradient.maml_options import MAMLOptions
from tasksuite.predictions import compute_masked_mean
from tasksuite.protocol import Evidence, concatenate_items
from tasksuite.rl.advantages import NormalEquations, compute_rollout_advantages


class EvidenceBuffer(NamedTuple):
    """What a `BatchCollector` keeps between rounds."""

    pending: tuple[Evidence, ...] = ()  # the evidence that a later batch will contain
    baseline: NormalEquations = NormalEquations()  # of the linear value function, over the completed rollouts


class BatchCollector(Protocol):
    """Decides when the inner loop runs, and on which batch."""

    def collect_batch(
        self, buffer: EvidenceBuffer, evidence: Evidence, is_first_batch: bool
    ) -> tuple[EvidenceBuffer, Evidence | None]:
        """Return the buffer after one round of `evidence`, and the batch to adapt to, or None if it is incomplete."""


class SupervisedBatches:
    """Runs the inner loop on the labelled evidence of each round, unless that has no items."""

    def collect_batch(
        self, buffer: EvidenceBuffer, evidence: Evidence, is_first_batch: bool
    ) -> tuple[EvidenceBuffer, Evidence | None]:
        return buffer, evidence if evidence.x.shape[1] else None


@dataclass(frozen=True)
class PolicyGradientBatches:
    """A batch is a set of complete rollouts, whose actions are weighted by their normalised advantages."""

    observation_space: Space[Any]
    options: MAMLOptions

    def collect_batch(
        self, buffer: EvidenceBuffer, evidence: Evidence, is_first_batch: bool
    ) -> tuple[EvidenceBuffer, Evidence | None]:
        """Buffer `evidence` until all rollouts end, and then return them with normalised advantages as `reward`."""
        if not evidence.mask.any():
            return buffer, None
        pending = (*buffer.pending, evidence)
        if not evidence.ends_batch():
            return buffer._replace(pending=pending), None
        options = self.options
        batch = concatenate_items(pending)
        rollout_count = evidence.mask.shape[1]
        advantages, baseline = compute_rollout_advantages(
            batch, rollout_count, self.observation_space, buffer.baseline, options.discount, options.smoothing
        )
        root_mean_square = compute_masked_mean(advantages.square(), batch.mask)[:, None].sqrt()
        if options.by_cost:
            advantages = advantages * compute_masked_mean(batch.reward, batch.mask)[:, None].abs()
        rate_multiplier = 1.0 if is_first_batch else options.later
        item_weights = advantages * rate_multiplier / (root_mean_square + 1e-6)
        return EvidenceBuffer(baseline=baseline), batch._replace(reward=item_weights)
