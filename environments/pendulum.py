"""Gymnasium's pendulum, with hidden physical parameters."""

import numpy as np
from gymnasium.spaces import Box

from tasksuite.environments.canvas import AGENT_COLOR, DARK_GRAY, LIGHT_GRAY, TASK_COLOR, Canvas
from tasksuite.environments.control_system import DEFAULT_HORIZON, ControlSimulator
from tasksuite.environments.simulator import Array
from tasksuite.rl.trial import ExpertPolicy

TIME_STEP = 0.05  # seconds
MAX_TORQUE = 2.0
VELOCITY_COST = 0.1
TORQUE_COST = 0.001

# The expert's hyperparameters, tuned on validation tasks.
_LQR_ANGLE_SCALE = 1.5  # The LQR takes over within this multiple of the angle that the motor can hold,
_LQR_ANGLE_MARGIN = 0.1  # plus this many radians.
_ENERGY_GAIN = 0.5  # The fraction of the energy error that the swing-up tries to remove per step.


def _compute_max_angular_velocity(length: Array, gravity: Array) -> Array:
    """Return the limit on the angular velocity: Gymnasium's 8, scaled up if the rod's natural frequency is higher.

    A limit of 8 barely permits a swing-up at Gymnasium's default `length` and `gravity`.
    """
    return 8 * (gravity / (10 * length)).clip(1, None) ** 0.5


def _compute_acceleration_coefficients(parameters: Array) -> tuple[Array, Array]:
    """Return the angular acceleration due to gravity on a horizontal rod, and that due to an action of 1."""
    mass, length, gravity, motor_strength = (parameters[..., index] for index in range(4))
    return 1.5 * gravity / length, 3 * motor_strength / (mass * length**2)


class PendulumSimulator(ControlSimulator, supports_torch=True):
    """The dynamics of `Pendulum-v1`: swing a rod upright and balance it.

    The state is the angle from upright and the angular velocity. The reward is
    `-(angle**2 + 0.1 * angular_velocity**2 + 0.001 * action**2)`, and the torque is the action times the motor's
    strength. The limit on the angular velocity depends on the task, so the observation space declares none.

    Args:
        num_envs: The number of sub-environments.
        horizon: The maximum number of steps in a rollout.
        render_mode: None or "rgb_array".
    """

    task_description = "the mass, the length and gravity, all positive, and a nonzero motor strength"
    default_parameters = (1.0, 1.0, 10.0, 1.0)
    parameter_labels = ("mass", "length", "gravity", "motor")
    reset_noise_size = 2
    render_fps = 20

    def __init__(self, num_envs: int, horizon: int = DEFAULT_HORIZON, render_mode: str | None = None) -> None:
        bounds = np.array([1, 1, np.inf], np.float32)
        super().__init__(num_envs, Box(-bounds, bounds), Box(-MAX_TORQUE, MAX_TORQUE, (1,)), horizon, render_mode)
        self._initial_state_bounds = np.array([np.pi, 1])

    def clip_motor_scale(self, scales: Array) -> Array:
        # A motor that is weak for the rod's weight cannot complete the swing-up within the horizon.
        return np.maximum(scales[:, -1], scales[:, :-1].prod(1) / 2)

    def create_initial_state(self, noise: Array) -> Array:
        return (2 * noise - 1) * self._initial_state_bounds

    def integrate_dynamics(self, parameters: Array, state: Array, control: Array) -> Array:
        angle, velocity = state.T
        gravity_gain, motor_gain = _compute_acceleration_coefficients(parameters)
        max_velocity = _compute_max_angular_velocity(length=parameters[:, 1], gravity=parameters[:, 2])
        acceleration = gravity_gain * self.xp.sin(angle) + motor_gain * control
        next_velocity = (velocity + TIME_STEP * acceleration).clip(-max_velocity, max_velocity)
        return self.xp.stack([angle + TIME_STEP * next_velocity, next_velocity], 1)

    def compute_transition(self, actions: Array, noise: Array) -> tuple[Array, Array, bool]:
        angle, velocity = self.state.T
        control = self.xp.asarray(actions[:, 0], dtype=float).clip(-MAX_TORQUE, MAX_TORQUE)
        wrapped_angle = (angle + np.pi) % (2 * np.pi) - np.pi
        cost = wrapped_angle**2 + VELOCITY_COST * velocity**2 + TORQUE_COST * control**2
        return self.integrate_dynamics(self.tasks, self.state, control), -cost, False

    def get_observations(self, state: Array) -> Array:
        angle, velocity = state.T
        return super().get_observations(self.xp.stack([self.xp.cos(angle), self.xp.sin(angle), velocity], 1))

    def create_expert(self, parameters: Array) -> ExpertPolicy:
        """Return an energy-shaping swing-up controller (Astrom and Furuta 2000) that switches to LQR near upright."""
        gains = self.compute_lqr_gains(parameters, state_costs=(1, VELOCITY_COST), control_cost=TORQUE_COST)
        gravity_gain, motor_gain = _compute_acceleration_coefficients(parameters[:, None])
        max_lqr_angle = _LQR_ANGLE_SCALE * MAX_TORQUE * np.abs(motor_gain) / gravity_gain + _LQR_ANGLE_MARGIN

        def select_actions(observations: Array, step: int) -> Array:
            cos, sin, velocity = np.moveaxis(observations, -1, 0)
            angle = np.arctan2(sin, cos)
            # The energy relative to rest upright. With its last term, it is what semi-implicit Euler conserves.
            energy = velocity**2 / 2 + gravity_gain * (cos - 1) + TIME_STEP / 2 * gravity_gain * velocity * sin
            next_velocity = velocity + TIME_STEP * gravity_gain * sin
            nonzero_velocity = np.copysign(np.abs(next_velocity) + 1e-6, next_velocity)
            swing_up_control = -_ENERGY_GAIN * energy / (TIME_STEP * motor_gain * nonzero_velocity)
            lqr_control = gains[..., 0] * angle + gains[..., 1] * velocity
            control = np.where(np.abs(angle) < max_lqr_angle, lqr_control, swing_up_control)
            return control.clip(-MAX_TORQUE, MAX_TORQUE)[..., None]

        return select_actions

    def render_frame(self, env_index: int) -> Array:
        angle = self.state[env_index, 0]
        mass, length, _, _ = self.tasks[env_index]
        half_width = max(2, length)
        rod_tip = (-length * np.sin(angle), length * np.cos(angle))
        canvas = Canvas(self.format_task_title(env_index), (-half_width, -half_width), (half_width, half_width))
        canvas.draw_circle((0, 0), length * canvas.scale[0], LIGHT_GRAY)
        canvas.draw_circle((0, length), 5, TASK_COLOR)
        canvas.draw_line((0, 0), rod_tip, 7 * (mass / length) ** 0.5, AGENT_COLOR)
        canvas.draw_circle((0, 0), 2, DARK_GRAY)
        return canvas.to_array()
