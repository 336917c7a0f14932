"""The base class of the cart-pole and the pendulum, whose tasks are vectors of physical parameters."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np
from scipy.linalg import solve_discrete_are

from tasksuite.core.rng import Stream
from tasksuite.environments.simulator import Array, Simulator
from tasksuite.rl.trial import ExpertPolicy

DEFAULT_MAX_SCALE = 2.0
DEFAULT_REVERSAL_PROBABILITY = 0.5
DEFAULT_HORIZON = 200


class ControlSimulator(Simulator):
    """A classic control system with hidden physical parameters.

    The last parameter of a task is the motor's strength, which is negative if its direction is reversed.
    """

    default_parameters: ClassVar[tuple[float, ...]]  # The values in Gymnasium's environment.
    parameter_labels: ClassVar[tuple[str, ...]]  # Short names for the title of a frame.

    @abstractmethod
    def clip_motor_scale(self, scales: Array) -> Array:
        """Clip the motor's scale to the range in which each task is solvable.

        Args:
            scales: Multiples of `default_parameters`, of shape `task parameter`.

        Returns:
            The motor's clipped scale, of shape `task`.
        """

    @abstractmethod
    def integrate_dynamics(self, parameters: Array, state: Array, control: Array) -> Array:
        """Integrate the equations of motion over one time step.

        Args:
            parameters: The physical parameters, of shape `env parameter`.
            state: The current state, of shape `env state`.
            control: The control input, of shape `env`, which is multiplied by the motor's strength.

        Returns:
            The next state, of shape `env state`.
        """

    @abstractmethod
    def create_expert(self, parameters: Array) -> ExpertPolicy:
        """Return a controller that knows `parameters`, of shape `task parameter`. It is not proven optimal."""

    def sample_tasks(
        self,
        stream: Stream,
        max_scale: float = DEFAULT_MAX_SCALE,
        reversal_probability: float = DEFAULT_REVERSAL_PROBABILITY,
    ) -> Array:
        """Sample physical parameters.

        Args:
            stream: One key per task.
            max_scale: Each default parameter is scaled log-uniformly between `1 / max_scale` and `max_scale`.
            reversal_probability: The probability that the motor's direction is reversed.

        Returns:
            The parameters, of shape `task parameter`.
        """
        scales = max_scale ** stream.each(len(self.default_parameters)).uniform(-1, 1).numpy()
        is_reversed = stream.fork("wiring").uniform().numpy() < reversal_probability
        scales[:, -1] = self.clip_motor_scale(scales) * np.where(is_reversed, -1, 1)
        return scales * self.default_parameters

    def is_valid_task_batch(self, tasks: Array) -> bool:
        """Return whether the motor's strength, the last parameter, is nonzero, and all others are positive."""
        return bool((tasks[:, :-1] > 0).all() and tasks[:, -1].all())

    def compute_lqr_gains(self, parameters: Array, state_costs: tuple[float, ...], control_cost: float) -> Array:
        """Compute the linear-quadratic regulator (LQR) of the dynamics, linearized about the upright state.

        Args:
            parameters: The physical parameters, of shape `task parameter`.
            state_costs: The diagonal of the state cost matrix Q.
            control_cost: The control cost R.

        Returns:
            Gains of shape `task 1 state`, whose dot product with a state is the control input.
        """
        # Finite differences in each state component and in the control. The upright state, 0, is a fixed point.
        perturbations = 1e-6 * np.eye(len(state_costs) + 1)[:, None].repeat(len(parameters), 1)
        responses = [
            self.integrate_dynamics(parameters, perturbation[:, :-1], perturbation[:, -1])
            for perturbation in perturbations
        ]
        jacobians = 1e6 * np.stack(responses, -1)
        gains = []
        for state_matrix, input_matrix in zip(jacobians[..., :-1], jacobians[..., -1:], strict=True):
            cost_to_go = solve_discrete_are(state_matrix, input_matrix, np.diag(state_costs), control_cost)
            weighted_input = input_matrix.T @ cost_to_go
            gains.append(-weighted_input @ state_matrix / (control_cost + weighted_input @ input_matrix))
        return np.array(gains)

    def format_task_title(self, env_index: int) -> str:
        """Return a sub-environment's parameters as multiples of `default_parameters`, for the title of a frame."""
        scales = self.tasks[env_index] / self.default_parameters
        return "  ".join(f"{label} {scale:.1f}" for label, scale in zip(self.parameter_labels, scales, strict=True))
