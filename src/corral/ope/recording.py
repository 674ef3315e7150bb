"""Playing a run's policy, and writing each step with the probability of its action."""

import io
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from gymnasium import spaces
from numpy import ndarray

from corral.control.config.base import ControlConfig
from corral.control.envs.make import maker_for
from corral.control.evaluation import EnvEvaluator, EvaluationStep
from corral.control.policies.base import ControlPolicy
from corral.control.spaces import log_values
from corral.control.spaces.actions import checked_actions
from corral.control.spaces.observations import leaf_of, paths_of
from corral.core.errors import InputError, expanded
from corral.core.log import log
from corral.data.logs import read_logs
from corral.data.logs.sources import FORMAT_KEY, LOG_FORMAT
from corral.ope.run_target import RunTarget, refuse_unfit_mode, require_single_agent, uniform_over
from corral.ope.targets import Mode
from corral.runtime.seeds import derive_seed
from corral.runtime.storage import files
from corral.runtime.storage.policies import restored
from corral.runtime.storage.run import PathLike, RunFolder


def record(
    run: PathLike,
    out: PathLike,
    /,
    *,
    episodes: int,
    mode: str = "stochastic",
    checkpoint: PathLike = "best",
    trust_code: bool = True,
    **overrides: Any,
) -> Path:
    """Write `episodes` of a run's policy, a row a step, to the new Parquet file `out`."""
    path = expanded(out)
    sampling = Mode.parse(mode)
    if path.suffix.lower() != ".parquet" or path.exists():
        fault = "already exists" if path.exists() else "is not Parquet"
        raise InputError(f"{path} {fault}. Give --out a new FILE.parquet.")
    if not isinstance(episodes, Integral) or episodes < 1:
        raise InputError(f"episodes must be a whole number, at least 1 (got {episodes}).")
    if sampling.epsilon == 0:
        raise InputError(
            "Logs of a greedy policy say nothing of other actions. Use --mode stochastic or epsilon:E."
        )
    config = RunFolder.open(run).config_for_playing(overrides, trust_code=trust_code)
    if not isinstance(config, ControlConfig):
        raise InputError(f"record plays a PPO, A3C, DQN or SAC run, and this is {config.algorithm}.")
    with restored(config, run, checkpoint) as (algorithm, _):
        policy = require_single_agent(algorithm.policy)
        refuse_unfit_mode(policy, sampling)
        turns: list[EvaluationStep] = []
        evaluator = EnvEvaluator(algorithm, maker_for(config))
        sampled, seed = config.replace(eval={"deterministic": False}), derive_seed(config.seed, "record")
        evaluator.play(_Explorer(policy, sampling), sampled, episodes, seed, after_step=turns.append)
        frame = _frame([_columns(policy, turn) for turn in turns])
        logs = read_logs(frame, {})
        probabilities = np.exp(RunTarget(str(run), policy, sampling, logs).log_probs())
    if not policy.actions.box and probabilities.min() > 0.999:
        log.warning("The policy took only its likeliest actions. To explore, give --mode epsilon:0.1.")
    content = io.BytesIO()  # polars would report a full disk as an error of its own.
    frame.with_columns(action_prob=probabilities).write_parquet(
        content, metadata={FORMAT_KEY: str(LOG_FORMAT)}
    )
    with files.atomic_output(path) as draft:
        draft.write_bytes(content.getbuffer())
        files.sync(draft)
    mean = logs.rewards.sum() / episodes
    log.info(f"Recorded {episodes:,} episodes, {len(frame):,} steps, with a mean return of {mean:.4g}")
    return path


class _Explorer:
    """Samples as the policy does or, with an epsilon, takes a uniform legal action that often."""

    def __init__(self, policy: ControlPolicy[Any], mode: Mode) -> None:
        self._policy, self._epsilon, self.initial_state = policy, mode.epsilon, policy.initial_state

    def act_flat(
        self, observations: ndarray, masks: ndarray, state: ndarray, rng: np.random.Generator | None
    ) -> tuple[Any, ndarray]:
        assert rng
        sampling = rng if self._epsilon is None else None
        codec = self._policy.actions
        rows, state = self._policy.action_rows(observations, masks, state, sampling)
        checked_actions(rows)
        if self._epsilon:
            explores = rng.random(len(masks)) < self._epsilon
            legal = masks if masks.shape[1] else np.ones((len(masks), codec.outputs), bool)
            uniform = uniform_over(legal, codec.sizes).sample(torch.from_numpy(codec.noise(rng, len(masks))))
            rows[explores] = uniform.numpy()[explores]
        return codec.to_env(rows), state


def _columns(policy: ControlPolicy[Any], turn: EvaluationStep) -> dict[str, ndarray]:
    step, codec, envs = turn.step, policy.preprocessor.codec, np.array(turn.playing)

    def shaped(rows: ndarray, space: spaces.Space) -> ndarray:
        return rows.reshape(len(envs)) if isinstance(space, spaces.Discrete) else rows.reshape(len(envs), -1)

    parts = [
        leaf_of(turn.actions, path)[envs].reshape(len(envs), -1) for path in paths_of(policy.action_space)
    ]
    columns = {
        "episode": turn.first_episode + envs,
        "obs": shaped(log_values.from_rows(codec, turn.observations[envs]), codec.space),
        "action": shaped(np.concatenate(parts, axis=1), policy.action_space),
        "reward": step.rewards[envs].astype(np.float64),
        "next_obs": shaped(log_values.from_rows(codec, step.next_observations[envs]), codec.space),
        "terminated": step.terminated[envs],
        "truncated": (step.ended & ~step.terminated)[envs],
    }
    if turn.masks.shape[1]:
        columns |= {"action_mask": turn.masks[envs], "next_action_mask": step.next_masks[envs]}
    return columns


def _frame(turns: list[dict[str, ndarray]]) -> pl.DataFrame:
    frame = pl.DataFrame({name: np.concatenate([turn[name] for turn in turns]) for name in turns[0]})
    frame = frame.sort("episode", maintain_order=True).with_columns(pl.selectors.array().arr.to_list())
    is_last = pl.col("episode").is_last_distinct()  # Also where eval.max_episode_steps truncated it.
    frame = frame.with_columns(truncated=is_last & ~pl.col("terminated"))
    return frame.select("episode", pl.int_range(pl.len()).over("episode").alias("t"), pl.exclude("episode"))
