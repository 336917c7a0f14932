"""Episode samplers, for `family.sampler` and `Pooled.dealing`, and the functions from which to build another."""

from tasksuite.sampling.dirichlet import Dirichlet
from tasksuite.sampling.round_assembly import create_shuffled_round, sample_padded_round
from tasksuite.sampling.samplers import (
    Aligned,
    Even,
    MetaDataset,
    Sampler,
    Uneven,
    Valued,
    Verdicts,
    sample_eligible_classes,
)

__all__ = [
    "Aligned",
    "Dirichlet",
    "Even",
    "MetaDataset",
    "Sampler",
    "Uneven",
    "Valued",
    "Verdicts",
    "create_shuffled_round",
    "sample_eligible_classes",
    "sample_padded_round",
]
