"""The `control` family: classic control with hidden physical parameters."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from tasksuite.core.rng import Stream
from tasksuite.environments.cart_pole import CartPoleSimulator
from tasksuite.environments.control_system import (
    DEFAULT_HORIZON,
    DEFAULT_MAX_SCALE,
    DEFAULT_REVERSAL_PROBABILITY,
    ControlSimulator,
)
from tasksuite.environments.pendulum import PendulumSimulator
from tasksuite.environments.simulator import Array, SimulatorFamily
from tasksuite.options import Count, Fraction, Natural
from tasksuite.rl.trial import ExpertPolicy


@dataclass(frozen=True)
class Control(SimulatorFamily):
    """Gymnasium's pendulum or cart-pole with hidden physical parameters: shots are adaptation rollouts.

    A task scales the masses, the length, gravity and the motor's strength, each log-uniformly. To keep every task
    solvable, the motor is then raised to at least half of Gymnasium's strength relative to the weight that it moves,
    and the cart-pole's motor is capped.
    """

    shots: Natural = 10
    updates: Natural = 1
    system: Literal["pendulum", "cartpole"] = "pendulum"
    """The dynamics and rewards: those of Gymnasium's `Pendulum-v1` or `CartPole-v1`."""
    spread: Annotated[float, Field(ge=1, le=3)] = DEFAULT_MAX_SCALE
    """The maximum scale factor: each physical parameter is multiplied by a log-uniform value from 1/spread to spread.
    It ranges from 1 to 3; above that, some dynamics are too fast for the time step."""
    reversed: Fraction = DEFAULT_REVERSAL_PROBABILITY
    """The probability that the motor's direction is reversed."""
    horizon: Count = DEFAULT_HORIZON
    """The maximum number of steps in a rollout."""

    def create_simulator(self, num_envs: int) -> ControlSimulator:
        if self.system == "cartpole":
            return CartPoleSimulator(num_envs, self.horizon)
        return PendulumSimulator(num_envs, self.horizon)

    def sample_tasks(self, split: str, stream: Stream) -> Array:
        return self.create_simulator(1).sample_tasks(stream, self.spread, self.reversed)

    def expert(self, split: str, task: Stream) -> ExpertPolicy:
        """Return a controller that knows the physical parameters. Its return is not a proven upper bound."""
        return self.create_simulator(1).create_expert(self.sample_tasks(split, task))
