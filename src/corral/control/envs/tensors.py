"""Batched envs that speak torch tensors."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from numpy import ndarray
from torch import Tensor

from corral.control.envs.base import Step
from corral.control.envs.conventions import MASK_KEY, MASK_METHOD, SUCCESS_KEYS
from corral.control.envs.single import SingleAgentEnvs
from corral.control.spaces.actions import nested
from corral.control.spaces.observations import leaf_of, paths_of
from corral.control.spaces.tensor_codecs import Flattener
from corral.core.errors import InputError
from corral.functional.arrays import to_device

_FINAL_KEYS = ("final_obs", "final_observation")  # Gymnasium's, and ManiSkill's.
_SAME_STEP_CONTRACT = (
    "A tensor env that resets in the step that ends an episode must set metadata['autoreset_mode'] to "
    "AutoresetMode.SAME_STEP, and then give info['final_obs'] as one batch, like its observations."
)


class TensorStep(NamedTuple):
    rewards: Tensor
    terminated: Tensor
    ended: Tensor
    valid: Tensor
    success: Tensor | None
    finals: tuple[Tensor, Tensor] | None
    """The rows and masks that the actions led to, if some envs have been reset since."""


def device_of(env: VectorEnv, seed: int) -> torch.device | None:
    """Where the env keeps its observations, or None if they are no tensors."""
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv):
        return None
    found = _first_leaf(env.reset(seed=seed)[0])
    return found.device if isinstance(found, Tensor) else None


class TensorEnvs(SingleAgentEnvs):
    """`advance` stays on the env's device and never waits for it. `step` copies its results to NumPy."""

    rows: Tensor
    legal: Tensor
    """With `rows`, the masks and observations to act on next."""
    _running: Tensor
    """False where an episode has ended and the next step will only reset."""
    _lacked_finals: Tensor

    def __init__(self, env: VectorEnv, obey_masks: bool, device: torch.device) -> None:
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space, obey_masks)
        self.device, self._env = device, env
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._flatten = Flattener(self.observation_codec).to(device)

    def _members(self) -> Sequence[Any]:
        return getattr(self._env, "simulators", [self._env])

    def first_env(self) -> Any:
        return self._env

    def prepare_to_evaluate(self) -> None:
        super().prepare_to_evaluate()
        if hasattr(self._env, "ignore_terminations"):
            self._env.ignore_terminations = True

    def advance(self, actions: Any) -> TensorStep:
        observations, rewards, terminated, truncated, info = self._env.step(actions)
        valid, rewards = self._running, torch.where(self._running, self._column(rewards), 0.0)
        terminated = self._column(terminated).bool() & valid
        ended = self._column(truncated).bool() & valid | terminated
        self.rows, self.legal = self._read(observations, info)
        if self.infos:  # This does wait for the device.
            self._add_info(info, *_on_host(valid, ended))
        success, finals = self._success(info), None
        key = next((key for key in _FINAL_KEYS if key in info), None)
        if key and (self._mode is AutoresetMode.NEXT_STEP or not isinstance(_first_leaf(info[key]), Tensor)):
            raise InputError(_SAME_STEP_CONTRACT)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._running = ~ended
            self.legal |= ended[:, None]  # Any action will do, and a final state may allow none.
        elif key:
            last_info = info.get("final_info", {})
            rows, legal = self._read(info[key], {**info, **last_info})
            finals = rows.where(ended[:, None], self.rows), legal.where(ended[:, None], self.legal)
            if (last := self._success(last_info)) is not None:
                success = last & ended if success is None else last.where(ended, success)
        elif self._mode is AutoresetMode.SAME_STEP:
            self._lacked_finals = self._lacked_finals | ended
        elif ended.any():  # Here the host has to know.
            finals = self.rows, self.legal
            rows, legal = self._read(*self._env.reset(options={"reset_mask": ended.clone()}))
            self.rows = rows.where(ended[:, None], self.rows)
            self.legal = legal.where(ended[:, None], self.legal)
        if self.bootstraps_on_success and success is not None:
            terminated = terminated & ~success
        return TensorStep(rewards, terminated, ended, valid, success, finals)

    def check(self) -> None:
        """Raise for what `advance` could not wait to learn."""
        if self._lacked_finals.any():
            raise InputError(_SAME_STEP_CONTRACT)

    def _reset(self, seed: int) -> None:
        observations, info = self._env.reset(seed=seed)
        self._running = torch.ones(self.count, dtype=torch.bool, device=self.device)
        self._lacked_finals = ~self._running
        self._find_mask_source(info, hasattr(self._env.unwrapped, MASK_METHOD))
        self.rows, self.legal = self._read(observations, info)
        self.observations, self.masks = _on_host(self.rows, self.legal)

    def _step(self, actions: Any) -> tuple[Step, dict[int, bool | None]]:
        space = self.action_codec.space
        parts = (to_device(leaf_of(actions, path), self.device) for path in paths_of(space))
        step = self.advance(nested(space, parts))
        self.check()
        self.observations, self.masks = _on_host(self.rows, self.legal)
        rewards = step.rewards.cpu().double().numpy()
        terminated, ended, valid = _on_host(step.terminated, step.ended, step.valid)
        following = _on_host(*step.finals) if step.finals else (self.observations, self.masks)
        successes: dict[int, bool | None] = dict.fromkeys(ended.nonzero()[0].tolist())
        if step.success is not None:
            (success,) = _on_host(step.success & step.valid)
            self.succeeded |= success
            successes = {index: bool(success[index]) for index in successes}
        return Step(rewards, terminated, ended, following[0], following[1], valid, []), successes

    def _close(self) -> None:
        self._env.close()

    def _add_info(self, info: Mapping[str, Any], valid: ndarray, ended: ndarray) -> None:
        assert self.infos
        if self._mode is AutoresetMode.SAME_STEP and "final_info" not in info and ended.any():
            raise InputError(
                "log.info: a tensor env that resets in the step that ends an episode must give that step's "
                "own info as info['final_info']."
            )
        self.infos.add_batch(info, valid, ended)

    def _column(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.device).reshape(self.count)

    def _success(self, info: Mapping[str, Any]) -> Tensor | None:
        """As `is_success`, for a tensor with a flag for each env, or one for each of its goals."""
        flags = next((info[key] for key in SUCCESS_KEYS if key in info), None)
        if flags is None:
            return None
        return (torch.as_tensor(flags, device=self.device).reshape(self.count, -1) >= 1).all(1)

    def _read(self, observations: Any, info: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        rows = self._flatten(observations)
        if self.mask_source is None:
            self._refuse_stray_mask(info)
            return rows, torch.ones(self.count, 0, dtype=torch.bool, device=self.device)
        if self.mask_source == "method":
            masks = getattr(self._env.unwrapped, MASK_METHOD)()
        else:
            masks = (observations if self.mask_source == "observation" else info).get(MASK_KEY)
        shape = self.count, self._choices.outputs
        if not isinstance(masks, Tensor) or masks.shape != shape:
            raise InputError(
                f"A tensor env's action masks must be one tensor of the shape {list(shape)}, at every step. "
                "To train without masks, set env.action_masks=false."
            )
        return rows, masks != 0


def _first_leaf(found: Any) -> Any:
    while isinstance(found, Mapping | tuple) and found:
        found = next(filter(len, found.values() if isinstance(found, Mapping) else found))
    return found


def _on_host(*tensors: Tensor) -> list[ndarray]:
    return [tensor.cpu().numpy() for tensor in tensors]
