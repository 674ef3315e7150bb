"""Filling a replay buffer with logs."""

import math
from typing import Any

import numpy as np

from corral.control.config.off_policy import OffPolicyConfig
from corral.control.envs.base import AgentSpec, Envs, Step
from corral.control.offline.fitting import steps_for_env
from corral.control.replay.buffer import ReplayBuffer
from corral.core.log import log
from corral.data.logs import read_logs
from corral.data.logs.roles import mapped_by

_HOW = "replay.logs.columns."
_ROWS_AT_ONCE = 2**16


def fill(replay: ReplayBuffer, envs: Envs, config: OffPolicyConfig, policy: Any) -> None:
    """Each env's ring takes a stretch of the logs, as if that env had played it."""
    assert isinstance(envs.spec, AgentSpec)
    files = config.replay.logs
    with mapped_by(_HOW):
        logs = read_logs(files.path, files.columns, policy_batch=files.policy_batch)
    for warning in logs.warnings:
        log.warning(warning)
    steps = steps_for_env(logs, envs.spec, config.clip_rewards, _HOW)
    if config.env.bootstrap_on_success and steps.terminated.any():
        log.warning(
            "Logs do not say which endings were successes, so env.bootstrap_on_success holds only for new "
            "episodes. Mark the logs' successes as truncated instead, to value them alike."
        )
    kept = np.flatnonzero(steps.is_whole)
    is_last = np.append(steps.successors[kept[:-1]] != kept[1:], True)[: len(kept)]
    length = math.ceil(len(kept) / envs.count)
    is_last[length - 1 :: max(length, 1)] = True
    for place in range(length):
        at = place + length * np.arange(envs.count)
        valid, at = at < len(kept), at.clip(max=len(kept) - 1)
        rows, after = kept[at], steps.successors[kept[at]]
        outcome = steps.rewards[rows], steps.terminated[rows], is_last[at]
        step = Step(*outcome, steps.observations[after], steps.masks[after], valid, [])
        replay.add(steps.observations[rows], steps.masks[rows], steps.actions[rows], step)
    for rows in np.array_split(kept, len(kept) // _ROWS_AT_ONCE + 1):
        for observations in replay.as_replayed(steps.observations[rows]):
            policy.preprocessor.update(observations, steps.masks[rows], np.ones(len(rows), bool))
    if len(replay) < len(kept):
        log.warning(f"replay.size has room for only {len(replay):,} of the logs' {len(kept):,} transitions.")
    log.info(f"The replay buffer starts with {len(replay):,} transitions, of {len(steps.rewards):,} rows")
