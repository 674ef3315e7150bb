"""Twins of Gymnasium's HalfCheetah, Hopper and Walker2d, which call MuJoCo from compiled code."""

import math
from ctypes import CDLL, addressof, c_int, c_void_p
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from numpy import ndarray

from corral.control.envs.compiled.env import Unsuitable
from corral.control.envs.compiled.translation import NativeFunction
from corral.control.envs.compiled.twins.base import Twin
from corral.fused.native import ADDRESS

_ANY = (-math.inf, math.inf)
_PARTS = mujoco.mjtState
# With the controls, this is all that the next step depends on. The solver starts from its last answer.
_PHYSICS = int(_PARTS.mjSTATE_QPOS) | int(_PARTS.mjSTATE_QVEL) | int(_PARTS.mjSTATE_WARMSTART)
_CONTROLS = int(_PARTS.mjSTATE_CTRL)
_LIBRARY = str(next(Path(mujoco.__file__).parent.glob("libmujoco.*")))

_mj_step = NativeFunction(_LIBRARY, "mj_step", ADDRESS, ADDRESS)
_mj_get_state = NativeFunction(_LIBRARY, "mj_getState", ADDRESS, ADDRESS, ADDRESS, c_int)
_mj_set_state = NativeFunction(_LIBRARY, "mj_setState", ADDRESS, ADDRESS, ADDRESS, c_int)
_mju_zero = NativeFunction(_LIBRARY, "mju_zero", ADDRESS, c_int)


class _Runner(Twin):
    """A robot in a plane that is paid to go forward. Its first joints are x, the height and the pitch.

    The state is MuJoCo's `qpos`, `qvel` and `qacc_warmstart`. Each env's `mjData` is only its workspace.
    """

    arguments: tuple[str, ...] = (
        "frame_skip",
        "forward_reward_weight",
        "ctrl_cost_weight",
        "reset_noise_scale",
        "exclude_current_positions_from_observation",
    )
    has_normal_speeds = False
    """At the start, in place of uniform ones."""
    speed_limit = 10.0
    """Of what is observed."""
    healthy_reward, terminate_when_unhealthy, pays_for_falling = 0.0, False, False
    healthy_state_range = healthy_z_range = healthy_angle_range = _ANY
    profiler_clock = addressof(c_void_p.in_dll(CDLL(_LIBRARY), "mjcb_time"))

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self._model, self._data = real.model, mujoco.MjData(real.model)
        self.model, self.data = self._model._address, self._data._address
        self.joints, self.init_qpos = real.model.nq, real.init_qpos
        self.state_size = 3 * self.joints
        if mujoco.mj_stateSize(real.model, _PHYSICS) != self.state_size:
            raise Unsuitable("its model is not the one that its twin knows")
        self.frame_skip, self.dt = int(real.frame_skip), float(real.dt)
        self.forward_reward_weight = float(real._forward_reward_weight)
        self.ctrl_cost_weight = float(real._ctrl_cost_weight)
        self.reset_noise_scale = float(real._reset_noise_scale)
        self.first_observed = 1 if real._exclude_current_positions_from_observation else 0

    def start(self, state: ndarray, rng: Any) -> None:
        noise = self.reset_noise_scale
        for joint in range(self.joints):
            state[joint] = self.init_qpos[joint] + rng.uniform(-noise, noise)
        for joint in range(self.joints, 2 * self.joints):
            state[joint] = rng.normal(0.0, noise) if self.has_normal_speeds else rng.uniform(-noise, noise)

    def advance(self, state: ndarray, action: ndarray, rng: Any) -> tuple[float, bool]:
        x, effort = state[0], 0.0
        # Each new MjData in Python turns on MuJoCo's profiler, which takes a fifth of a step's time.
        _mju_zero(self.profiler_clock, 1)
        _mj_set_state(self.model, self.data, state.ctypes.data, _PHYSICS)
        _mj_set_state(self.model, self.data, action.ctypes.data, _CONTROLS)
        for _ in range(self.frame_skip):
            _mj_step(self.model, self.data)
        _mj_get_state(self.model, self.data, state.ctypes.data, _PHYSICS)

        is_healthy = _within(state[1], self.healthy_z_range) and _within(state[2], self.healthy_angle_range)
        for entry in range(2, 2 * self.joints):
            is_healthy &= _within(state[entry], self.healthy_state_range)
        for torque in action:
            effort += torque * torque
        reward = self.forward_reward_weight * (state[0] - x) / self.dt - self.ctrl_cost_weight * effort
        if is_healthy or self.pays_for_falling:
            reward += self.healthy_reward
        return reward, self.terminate_when_unhealthy and not is_healthy

    def observe(self, state: ndarray) -> ndarray:
        observation = np.empty(2 * self.joints - self.first_observed)
        for entry in range(self.first_observed, 2 * self.joints):
            limit = math.inf if entry < self.joints else self.speed_limit
            observation[entry - self.first_observed] = min(max(state[entry], -limit), limit)
        return observation

    def scatter(self, state: ndarray, rng: np.random.Generator) -> None:
        joints, spread = self.joints, rng.random()
        state[:joints] = self.init_qpos + spread * rng.uniform(-1.2, 1.2, joints)
        state[joints : 2 * joints] = spread * rng.uniform(-12, 12, joints)

    def impose(self, state: ndarray, real: Any) -> None:
        real.data.qpos[:], real.data.qvel[:], real.data.qacc_warmstart[:] = state.reshape(3, -1)


def _within(value: float, bounds: tuple[float, float]) -> bool:
    return bounds[0] < value < bounds[1]


def _floats(bounds: Any) -> tuple[float, float]:
    low, high = bounds
    return float(low), float(high)


class HalfCheetah(_Runner):
    has_normal_speeds, speed_limit = True, math.inf


class Walker2d(_Runner):
    arguments = (
        *_Runner.arguments,
        "healthy_reward",
        "terminate_when_unhealthy",
        "healthy_z_range",
        "healthy_angle_range",
    )

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.healthy_reward = float(real._healthy_reward)
        self.terminate_when_unhealthy = bool(real._terminate_when_unhealthy)
        self.healthy_z_range = _floats(real._healthy_z_range)
        self.healthy_angle_range = _floats(real._healthy_angle_range)
        self.pays_for_falling = self.terminate_when_unhealthy and real.spec.version == 4


class Hopper(Walker2d):
    arguments = (*Walker2d.arguments, "healthy_state_range")

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.healthy_state_range = _floats(real._healthy_state_range)
