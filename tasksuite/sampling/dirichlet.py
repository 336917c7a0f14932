"""Episodes whose queries have Dirichlet-distributed class proportions (Veilleux et al. 2021)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tasksuite.core.rng import Stream
from tasksuite.protocol import Round
from tasksuite.sampling.pools import Pool
from tasksuite.sampling.round_assembly import create_padded_round
from tasksuite.sampling.samplers import Sampler, sample_eligible_classes

_TOLERANCE = 1e-9  # of a fractional query count
_PROBE_EPISODE_COUNT = 1000
_MAX_SILENT_CAPPED_FRACTION = 0.01


def sample_log_gamma(concentration: float, stream: Stream) -> Tensor:
    """Return the logarithm of one Gamma(`concentration`, 1) sample per key. Their softmax is a Dirichlet sample."""
    from scipy.special import gammaincinv  # Importing it is slow, and no other sampler needs it.

    # Gamma(a) is Gamma(a + 1) * U ** (1 / a), whose logarithm does not underflow for a small `a`.
    samples = torch.from_numpy(gammaincinv(concentration + 1, stream.uniform().numpy()))
    return samples.log() + stream.fork("power").uniform().log() / concentration


def allocate_counts(log_weights: Tensor, total_count: int, capacities: Tensor) -> Tensor:
    """Divide `total_count` among the ways in proportion to their weights, by the largest remainder method.

    A way whose quota exceeds its capacity receives its capacity, and the others divide the rest in proportion.

    Args:
        log_weights: float64, `task way`.
        total_count: The sum of each task's counts.
        capacities: The upper bounds of the counts, `task way`. Each task's sum is at least `total_count`.

    Returns:
        The counts, `task way`.
    """
    capped_mask = torch.zeros_like(capacities, dtype=torch.bool)
    while True:  # Each iteration but the last caps another way.
        remaining_counts = total_count - (capacities * capped_mask).sum(1, keepdim=True)
        proportions = log_weights.masked_fill(capped_mask, -torch.inf).softmax(1)
        quotas = torch.where(capped_mask, capacities, remaining_counts * proportions)
        overflow_mask = quotas > capacities.double() + _TOLERANCE
        if not overflow_mask.any():
            break
        capped_mask |= overflow_mask
    counts = quotas.floor().long()
    remainders = torch.where(counts < capacities, quotas - counts, -1)
    remainder_ranks = remainders.argsort(dim=1, descending=True, stable=True).argsort(1)
    return counts + (remainder_ranks < total_count - counts.sum(1, keepdim=True))


@dataclass(frozen=True)
class Dirichlet(Sampler):
    """Episodes with a balanced support and `ways * queries` class-imbalanced queries (Veilleux et al. 2021).

    The class proportions follow a symmetric Dirichlet distribution, so a class may have no query. An episode has the
    same classes and support as that of `Even` with the same sizes and index.

    Departures from the authors' code:

    - A class that is too small for its quota supplies all its remaining items, and the other classes make up the
      difference in proportion. Their code returns fewer queries.
    - A query is never in the support. Their code samples the two independently.

    Attributes:
        ways: The number of classes.
        shots: The number of support items per class.
        queries: The mean number of queries per class.
        concentration: The Dirichlet parameter of each class. A lower value gives more imbalance.
    """

    ways: int
    shots: int
    queries: int
    concentration: float = 2.0

    @property
    def items(self) -> int:
        return self.shots + self.queries

    @property
    def is_nested(self) -> bool:
        return False

    def __str__(self) -> str:
        return f"{self.ways} ways with {self.shots} shots and a mean of {self.queries} queries"

    def _sample_log_weights(self, task_stream: Stream) -> Tensor:
        return sample_log_gamma(self.concentration, task_stream.fork("proportions").each(self.ways))

    def sample_classes(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Tensor:
        return sample_eligible_classes(self, pool, task_stream)

    def sample_episodes(self, pool: Pool, task_stream: Stream, data_stream: Stream) -> Round:
        class_indices = self.sample_classes(pool, task_stream, data_stream)
        class_sizes = pool.sizes[class_indices]
        query_width = self.ways * self.queries
        query_counts = allocate_counts(self._sample_log_weights(task_stream), query_width, class_sizes - self.shots)

        # As in `Even`, the support follows the first `queries` items of a class. Further queries follow the support.
        item_count = self.shots + int(query_counts.max())
        items = pool.starts[class_indices, None] + data_stream.each(self.ways).distinct(item_count, class_sizes)
        support_items = items[..., self.queries : self.items]
        query_items = torch.cat([items[..., : self.queries], items[..., self.items :]], -1)
        shot_counts = torch.full_like(query_counts, self.shots)
        return create_padded_round(support_items, shot_counts, query_items, query_counts, data_stream)

    def list_warnings(self, pool: Pool) -> tuple[str, ...]:
        """Warn if the class sizes limit the imbalance of more than 1% of the episodes."""
        task_stream = Stream.of("capped episodes", torch.arange(_PROBE_EPISODE_COUNT))
        capacities = pool.sizes[sample_eligible_classes(self, pool, task_stream)] - self.shots
        query_count = self.ways * self.queries
        log_weights = self._sample_log_weights(task_stream)
        uncapped_counts = allocate_counts(log_weights, query_count, torch.full_like(capacities, query_count))
        capped_fraction = float((uncapped_counts > capacities).any(1).double().mean())
        if capped_fraction <= _MAX_SILENT_CAPPED_FRACTION:
            return ()
        return (
            f"In about {capped_fraction:.0%} of the episodes with {self}, a class has too few items for its "
            f"proportion, so the queries are more balanced than Dirichlet({self.concentration:g}). "
            "Lower family.queries to avoid this.",
        )
