"""Online regression on random polynomials."""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from types import MappingProxyType

import torch
from torch.nn import functional

from tasksuite import spaces
from tasksuite.options import Count, Natural
from tasksuite.protocol import Family, Indices, Round, Spec

VARIABLE_COUNT = 3
DEGREE = 3
COEFFICIENT_STD = 0.2
# The factors of each monomial, of shape `monomial factor`. The index VARIABLE_COUNT stands for the constant 1.
_MONOMIAL_FACTORS = torch.tensor(list(combinations_with_replacement(range(VARIABLE_COUNT + 1), DEGREE)))


@dataclass(frozen=True)
class Polynomial(Family):
    """Cubics in three standard normal variables, observed one point at a time (Nichol 2017).

    Each of the 20 coefficients is normal, with a standard deviation of 0.2.
    """

    shots: Natural = 20
    """The number of support points, if the episodes are not online."""
    queries: Count = 25
    """The number of query points, if the episodes are not online."""

    wrapper_defaults = MappingProxyType({"online": 64})

    @property
    def spec(self) -> Spec:
        return Spec(spaces.values(VARIABLE_COUNT), spaces.values())

    def episodes(self, split: str, indices: Indices) -> Round:
        task, data = self.streams(split, indices)
        x = data.each(self.queries + self.shots).each(VARIABLE_COUNT).normal()
        factors = functional.pad(x, (0, 1), value=1.0)
        monomials = factors[..., _MONOMIAL_FACTORS.to(x.device, non_blocking=True)].prod(-1)
        coefficients = task.each(len(_MONOMIAL_FACTORS)).normal()[..., None]
        y = COEFFICIENT_STD * (monomials @ coefficients)
        query_x, support_x = x.float().tensor_split([self.queries], 1)
        query_y, support_y = y.float().tensor_split([self.queries], 1)
        return Round.labelled(support_x, support_y, query_x, query_y)
