"""The values of `Spec.prior`: public knowledge of a task distribution. A prior never contains a sampled task."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from tasksuite.predictions import Mixture


@runtime_checkable
class CurvePrior(Protocol):
    """A prior over functions of one variable."""

    def compute_posterior(self, x: Tensor, y: Tensor, mask: Tensor, query: Tensor) -> Mixture:
        """Compute the posterior predictive distribution.

        Args:
            x: Support inputs, as float64 of shape `task item`.
            y: Support targets, as float64 of shape `task item`.
            mask: Shape `task item`, True for the valid support points.
            query: Query inputs, as float64 of shape `task item`.

        Returns:
            The distribution of the target at each query.
        """


class ArmPrior(NamedTuple):
    """The prior of a multi-armed bandit.

    Attributes:
        reward_distribution: Bernoulli arms have success probabilities from Uniform(0, 1). Gaussian arms have means from
            Normal(0, 1), and reward noise with standard deviation 1.
        arms: The number of arms.
        pulls: The number of pulls in an episode.
        exact: False if the arms are correlated or come from a narrower range, so that this prior is approximate.
    """

    reward_distribution: Literal["bernoulli", "gaussian"]
    arms: int
    pulls: int
    exact: bool = True


class MdpPrior(NamedTuple):
    """The prior of a tabular MDP.

    Mean rewards are from Normal(1, 1), reward noise has standard deviation 1, and transition probabilities are from a
    flat Dirichlet distribution.

    Attributes:
        horizon: The number of steps in a rollout.
    """

    horizon: int


def compute_optimal_q_values(rewards: Tensor, transitions: Tensor, horizon: int) -> Tensor:
    """Solve known finite-horizon MDPs by value iteration.

    Args:
        rewards: Mean rewards, of shape `task state action`.
        transitions: Transition probabilities, of shape `task state action next_state`.
        horizon: The number of steps.

    Returns:
        The optimal expected return from each step onward, of shape `task step state action`.
    """
    q_values = [rewards]
    for _ in range(horizon - 1):
        q_values.append(rewards + torch.einsum("tsan,tn->tsa", transitions, q_values[-1].amax(-1)))
    return torch.stack(q_values[::-1], 1)


class Language(ABC):
    """A programming language in which each task is a program.

    A program is a uint8 sequence of opcodes, padded with zeros.

    Attributes:
        nesting: The change of nesting depth at each opcode. A program ends where the depth becomes negative.
    """

    nesting: ClassVar[tuple[int, ...]]

    @abstractmethod
    def text(self, program: Tensor) -> str:
        """Return the source code of `program`, or "" if its opcodes are not a valid program."""

    @abstractmethod
    def run(self, programs: Tensor, x: Tensor) -> Tensor:
        """Execute every program on every input. Execution always terminates.

        Args:
            programs: Shape `... program opcode`.
            x: The inputs, with the leading axes `... item`.

        Returns:
            The outputs, with the leading axes `... program item`.
        """

    @abstractmethod
    def is_successful(self, outputs: Tensor) -> Tensor:
        """Return whether each output of `run` comes from an execution that did not fail."""

    @abstractmethod
    def find_consistent_programs(self, programs: Tensor, x: Tensor, y: Tensor, max_count: int, /) -> Tensor:
        """Return the indices of the first `max_count` programs that map all of one task's inputs `x` to `y`."""

    @abstractmethod
    def enumerate_programs(self, length: int, max_count: int, /) -> Tensor:
        """Return up to `max_count` programs of description length `length`, with the shape `program opcode`.

        Programs that are trivially equivalent to another are omitted.
        """
