"""Gymnasium's cart-pole, with hidden physical parameters."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from tasksuite.environments.canvas import AGENT_COLOR, DARK_GRAY, GRAY, LIGHT_GRAY, Canvas
from tasksuite.environments.control_system import DEFAULT_HORIZON, ControlSimulator
from tasksuite.environments.simulator import Array
from tasksuite.rl.trial import ExpertPolicy

TIME_STEP = 0.02  # seconds
MAX_POSITION = 2.4
MAX_ANGLE = np.radians(12)
_OBSERVATION_BOUNDS = np.array([2 * MAX_POSITION, np.inf, 2 * MAX_ANGLE, np.inf], np.float32)


class CartPoleSimulator(ControlSimulator, supports_torch=True):
    """The dynamics of `CartPole-v1` (Barto et al. 1983).

    The state is the cart's position and velocity, and the pole's angle and angular velocity. Every step has reward 1.
    A rollout terminates when the pole tilts beyond 12 degrees or the cart leaves the track. A light pole can pass
    Gymnasium's observation bounds in its final step, so observations are clipped to them.

    Args:
        num_envs: The number of sub-environments.
        horizon: The maximum number of steps in a rollout.
        render_mode: None or "rgb_array".
    """

    task_description = (
        "the cart's mass, the pole's mass and half-length, and gravity, all positive, and a nonzero force"
    )
    default_parameters = (1.0, 0.1, 0.5, 9.8, 10.0)
    parameter_labels = ("cart", "pole", "length", "gravity", "motor")
    reset_noise_size = 4
    render_fps = 50

    def __init__(self, num_envs: int, horizon: int = DEFAULT_HORIZON, render_mode: str | None = None) -> None:
        super().__init__(num_envs, Box(-_OBSERVATION_BOUNDS, _OBSERVATION_BOUNDS), Discrete(2), horizon, render_mode)
        self._observation_bounds = _OBSERVATION_BOUNDS  # An attribute, so that `to` moves it to the device.

    def clip_motor_scale(self, scales: Array) -> Array:
        # A weak motor cannot recover the pole, and a very strong one topples it in a single step.
        _, _, length_scale, gravity_scale, motor_scale = scales.T
        mass_scale = np.average(scales[:, :2], 1, self.default_parameters[:2])
        return motor_scale.clip(mass_scale * gravity_scale / 2, 8 * mass_scale * length_scale)

    def create_initial_state(self, noise: Array) -> Array:
        """Map uniform `noise` to states whose components are uniform on (-0.05, 0.05), as in `CartPole-v1`."""
        return 0.1 * noise - 0.05

    def integrate_dynamics(self, parameters: Array, state: Array, control: Array) -> Array:
        cart_mass, pole_mass, half_length, gravity, force = parameters.T
        _, velocity, angle, angular_velocity = state.T
        sin = self.xp.sin(angle)
        cos = self.xp.cos(angle)
        total_mass = cart_mass + pole_mass
        mass_fraction = pole_mass / total_mass
        force_per_mass = force * control / total_mass + mass_fraction * half_length * angular_velocity**2 * sin
        angular_acceleration = (gravity * sin - cos * force_per_mass) / (half_length * (4 / 3 - mass_fraction * cos**2))
        acceleration = force_per_mass - mass_fraction * half_length * angular_acceleration * cos
        return state + TIME_STEP * self.xp.stack([velocity, acceleration, angular_velocity, angular_acceleration], 1)

    def compute_transition(self, actions: Array, noise: Array) -> tuple[Array, Array, Array]:
        state = self.integrate_dynamics(self.tasks, self.state, 2.0 * actions - 1)
        terminated = (abs(state[:, 0]) > MAX_POSITION) | (abs(state[:, 2]) > MAX_ANGLE)
        return state, self.xp.ones_like(state[:, 0]), terminated

    def get_observations(self, state: Array) -> Array:
        return super().get_observations(state).clip(-self._observation_bounds, self._observation_bounds)

    def create_expert(self, parameters: Array) -> ExpertPolicy:
        """Return a bang-bang controller that follows the sign of the LQR control."""
        gains = self.compute_lqr_gains(parameters, state_costs=(1, 0, 100, 0), control_cost=1)
        return lambda observations, step: ((gains * observations).sum(-1) > 0).astype(np.int64)

    def render_frame(self, env_index: int) -> Array:
        position, _, angle, _ = self.state[env_index]
        cart_mass, pole_mass, half_length, _, _ = self.tasks[env_index]
        cart_center = (position, 0)
        cart_half_size = np.array([0.3, 0.15]) * cart_mass ** (1 / 3)
        track_top = -cart_half_size[1]
        pole_tip = (position + 2 * half_length * np.sin(angle), 2 * half_length * np.cos(angle))
        canvas = Canvas(self.format_task_title(env_index), (-2.7, -0.5), (2.7, 3.1))
        canvas.draw_rectangle((-MAX_POSITION, track_top), (MAX_POSITION, track_top - 0.08), LIGHT_GRAY)
        canvas.draw_rectangle(np.subtract(cart_center, cart_half_size), np.add(cart_center, cart_half_size), GRAY)
        canvas.draw_line(cart_center, pole_tip, 14 * (pole_mass / half_length) ** 0.5, AGENT_COLOR)
        canvas.draw_circle(cart_center, 2, DARK_GRAY)
        return canvas.to_array()
