"""Twins of Gymnasium's classic control envs. Parameters have the names that the real envs give them."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from corral.control.envs.compiled.twins.base import Twin

# Taylor's series in x squared. Within pi/2 of 0 their error is below 1e-13.
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(10))
_COSINE = tuple((-1) ** k / math.factorial(2 * k) for k in range(10))


def _sin_cos(angle: float) -> tuple[float, float]:
    """Several times quicker than the C library's, which would take most of a step's time."""
    half_turns = np.rint(angle * (1 / math.pi))
    x = angle - half_turns * math.pi
    sign = 1.0 - 2.0 * (int(half_turns) & 1)
    return sign * x * _series(_SINE, x * x), sign * _series(_COSINE, x * x)


def _series(c: tuple[float, ...], x: float) -> float:
    """By Estrin's scheme, whose products do not wait for each other."""
    x2 = x * x
    x4 = x2 * x2
    high = c[4] + c[5] * x + (c[6] + c[7] * x) * x2 + (c[8] + c[9] * x) * x4
    return c[0] + c[1] * x + (c[2] + c[3] * x) * x2 + high * x4


def _wrapped(angle: float) -> float:
    return angle - 2 * math.pi * np.rint(angle * (0.5 / math.pi))


class CartPole(Twin):
    """The state is the cart's position and velocity, and the pole's angle and angular velocity."""

    arguments = ("sutton_barto_reward",)
    state_size = 4
    gravity, masspole, total_mass, length, polemass_length = 9.8, 0.1, 1.1, 0.5, 0.05
    force_mag, tau = 10.0, 0.02
    x_threshold, theta_threshold_radians = 2.4, math.radians(12)

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.upright_reward, self.fallen_reward = (0.0, -1.0) if real._sutton_barto_reward else (1.0, 1.0)

    def start(self, state: ndarray, rng: Any) -> None:
        for entry in range(4):
            state[entry] = rng.uniform(-0.05, 0.05)

    def advance(self, state: ndarray, action: int, rng: Any) -> tuple[float, bool]:
        spin, per_mass = state[3], 1 / self.total_mass
        sin, cos = _sin_cos(state[2])
        push = ((2 * action - 1) * self.force_mag + self.polemass_length * spin * spin * sin) * per_mass
        inertia = self.length * (4 / 3 - self.masspole * cos * cos * per_mass)
        angular_acceleration = (self.gravity * sin - cos * push) / inertia
        state[0] += self.tau * state[1]
        state[1] += self.tau * (push - self.polemass_length * angular_acceleration * cos * per_mass)
        state[2] += self.tau * spin
        state[3] += self.tau * angular_acceleration
        has_fallen = abs(state[0]) > self.x_threshold or abs(state[2]) > self.theta_threshold_radians
        return self.fallen_reward if has_fallen else self.upright_reward, has_fallen

    def observe(self, state: ndarray) -> tuple[float, ...]:
        return state[0], state[1], state[2], state[3]

    def scatter(self, state: ndarray, rng: np.random.Generator) -> None:
        state[:] = rng.uniform(-1, 1, 4) * (2.7, 3, 0.24, 3)

    def impose(self, state: ndarray, real: Any) -> None:
        real.state = state.copy()


class Pendulum(Twin):
    """The state is the angle from upright, and the angular velocity."""

    arguments = ("g",)
    state_size = 2
    max_speed, max_torque, dt, m, l = 8.0, 2.0, 0.05, 1.0, 1.0  # noqa: E741

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.g = float(real.g)

    def start(self, state: ndarray, rng: Any) -> None:
        state[0] = rng.uniform(-math.pi, math.pi)
        state[1] = rng.uniform(-1.0, 1.0)

    def advance(self, state: ndarray, action: ndarray, rng: Any) -> tuple[float, bool]:
        angle, spin = _wrapped(state[0]), state[1]
        torque = min(max(action[0], -self.max_torque), self.max_torque)
        acceleration = 1.5 * self.g / self.l * _sin_cos(angle)[0] + 3 / (self.m * self.l * self.l) * torque
        state[1] = min(max(spin + acceleration * self.dt, -self.max_speed), self.max_speed)
        state[0] = angle + state[1] * self.dt
        return -(angle * angle + 0.1 * spin * spin + 0.001 * torque * torque), False

    def observe(self, state: ndarray) -> tuple[float, ...]:
        sin, cos = _sin_cos(state[0])
        return cos, sin, state[1]

    def scatter(self, state: ndarray, rng: np.random.Generator) -> None:
        state[:] = rng.uniform(-1, 1, 2) * (20, 8)

    def impose(self, state: ndarray, real: Any) -> None:
        real.state = state.copy()


class Acrobot(Twin):
    """Two links of unit mass, length and moment of inertia, as in Sutton and Barto's book.

    The state is both angles and angular velocities, and then the cosine and sine of each angle.
    """

    state_size = 8
    dt, MAX_VEL_1, MAX_VEL_2 = 0.2, 4 * math.pi, 9 * math.pi

    def start(self, state: ndarray, rng: Any) -> None:
        for entry in range(4):
            state[entry] = np.float32(rng.uniform(-0.1, 0.1))
        _keep_sines(state)

    def advance(self, state: ndarray, action: int, rng: Any) -> tuple[float, bool]:
        # One step of Runge-Kutta's fourth order, for angles a and b with velocities u and v.
        torque, dt, half = action - 1.0, self.dt, self.dt / 2
        a, b, u1, v1 = state[0], state[1], state[2], state[3]
        du1, dv1 = _accelerations((state[5], state[4]), (state[7], state[6]), u1, v1, torque)
        u2, v2 = u1 + half * du1, v1 + half * dv1
        du2, dv2 = _accelerations(_sin_cos(a + half * u1), _sin_cos(b + half * v1), u2, v2, torque)
        u3, v3 = u1 + half * du2, v1 + half * dv2
        du3, dv3 = _accelerations(_sin_cos(a + half * u2), _sin_cos(b + half * v2), u3, v3, torque)
        u4, v4 = u1 + dt * du3, v1 + dt * dv3
        du4, dv4 = _accelerations(_sin_cos(a + dt * u3), _sin_cos(b + dt * v3), u4, v4, torque)
        sixth = dt / 6
        state[0] = _wrapped(a + sixth * (u1 + 2 * (u2 + u3) + u4))
        state[1] = _wrapped(b + sixth * (v1 + 2 * (v2 + v3) + v4))
        state[2] = min(max(u1 + sixth * (du1 + 2 * (du2 + du3) + du4), -self.MAX_VEL_1), self.MAX_VEL_1)
        state[3] = min(max(v1 + sixth * (dv1 + 2 * (dv2 + dv3) + dv4), -self.MAX_VEL_2), self.MAX_VEL_2)
        _keep_sines(state)
        is_high = state[5] * state[7] - state[4] * state[6] - state[4] > 1
        return 0.0 if is_high else -1.0, is_high

    def observe(self, state: ndarray) -> tuple[float, ...]:
        return state[4], state[5], state[6], state[7], state[2], state[3]

    def scatter(self, state: ndarray, rng: np.random.Generator) -> None:
        state[:4] = rng.uniform(-1, 1, 4) * (math.pi, math.pi, self.MAX_VEL_1, self.MAX_VEL_2)
        _keep_sines(state)

    def impose(self, state: ndarray, real: Any) -> None:
        real.state = state[:4].copy()


def _keep_sines(state: ndarray) -> None:
    state[5], state[4] = _sin_cos(state[0])
    state[7], state[6] = _sin_cos(state[1])


def _accelerations(
    first: tuple[float, float], second: tuple[float, float], u: float, v: float, torque: float
) -> tuple[float, float]:
    """Solves the acrobot's equations of motion. `first` and `second` are each angle's sine and cosine."""
    (sin1, cos1), (sin2, cos2) = first, second
    inertia, coupling, outer_inertia = 3.5 + cos2, 1.25 + 0.5 * cos2, 1.25
    outer_weight = 4.9 * (sin1 * cos2 + cos1 * sin2)
    inner_force = sin2 * v * (0.5 * v + u) - 14.7 * sin1 - outer_weight
    outer_force = torque - 0.5 * sin2 * u * u - outer_weight
    inverse = 1 / (inertia * outer_inertia - coupling * coupling)
    return (
        (outer_inertia * inner_force - coupling * outer_force) * inverse,
        (inertia * outer_force - coupling * inner_force) * inverse,
    )


class MountainCar(Twin):
    """The state is the position and the velocity."""

    arguments = ("goal_velocity",)
    state_size = 2
    min_position, max_position, max_speed, goal_position = -1.2, 0.6, 0.07, 0.5
    force, gravity = 0.001, 0.0025

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.goal_velocity = float(real.goal_velocity)

    def start(self, state: ndarray, rng: Any) -> None:
        state[0] = rng.uniform(-0.6, -0.4)

    def advance(self, state: ndarray, action: Any, rng: Any) -> tuple[float, bool]:
        return -1.0, self.drive(state, (action - 1) * self.force)

    def drive(self, state: ndarray, push: float) -> bool:
        """Whether the car has reached the goal."""
        velocity = state[1] + push - self.gravity * _sin_cos(3 * state[0])[1]
        velocity = min(max(velocity, -self.max_speed), self.max_speed)
        state[0] = min(max(state[0] + velocity, self.min_position), self.max_position)
        state[1] = 0.0 if state[0] == self.min_position and velocity < 0 else velocity
        return state[0] >= self.goal_position and state[1] >= self.goal_velocity

    def observe(self, state: ndarray) -> tuple[float, ...]:
        return state[0], state[1]

    def scatter(self, state: ndarray, rng: np.random.Generator) -> None:
        state[:] = rng.uniform((self.min_position, -self.max_speed), (self.max_position, self.max_speed))

    def impose(self, state: ndarray, real: Any) -> None:
        real.state = state.copy()


class MountainCarContinuous(MountainCar):
    goal_position, power = 0.45, 0.0015

    def advance(self, state: ndarray, action: Any, rng: Any) -> tuple[float, bool]:
        has_arrived = self.drive(state, min(max(action[0], -1.0), 1.0) * self.power)
        return 100.0 * has_arrived - 0.1 * action[0] * action[0], has_arrived
