"""Playing a run's policy, and writing each step with the probability of its action."""

import io
from collections import Counter, defaultdict
from copy import copy
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from gymnasium import spaces
from numpy import ndarray

from corral.control.config.base import ControlConfig
from corral.control.envs.base import Step
from corral.control.evaluation import EnvEvaluator, EvaluationStep
from corral.control.policies.base import ControlPolicy
from corral.control.policies.team import TeamPolicy
from corral.control.spaces import log_values
from corral.control.spaces.actions import checked_actions
from corral.control.spaces.observations import leaf_of, paths_of
from corral.core.errors import InputError, expanded
from corral.core.log import log
from corral.data.logs import read_logs
from corral.data.logs.sources import FORMAT_KEY, LOG_FORMAT
from corral.ope.targets.base import Mode
from corral.ope.targets.runs import refuse_unfit_mode, require_single_agent, run_target, uniform_over
from corral.runtime.parts import parts_of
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
        raise InputError(f"record plays a run that has an env, and this is {config.algorithm}.")
    with restored(config, run, checkpoint) as (algorithm, _):
        policy, turns = algorithm.policy, list[EvaluationStep]()
        player: Any
        if isinstance(policy, TeamPolicy):
            evaluator, player = parts_of(algorithm, EnvEvaluator)[0], copy(policy)
            player.agents = {name: _Explorer(own, sampling) for name, own in policy.agents.items()}
        else:
            evaluator, player = EnvEvaluator(algorithm), _Explorer(require_single_agent(policy), sampling)
        sampled, seed = config.replace(eval={"deterministic": False}), derive_seed(config.seed, "record")
        evaluator.play(player, sampled, episodes, seed, after_step=turns.append)
        if isinstance(policy, TeamPolicy):
            frame = _team_frame(policy, turns, sampling)
        else:
            frame = _frame(policy, [_columns(policy, turn) for turn in turns], sampling)
    agents = policy.roles if isinstance(policy, TeamPolicy) else [policy]
    if not any(own.actions.box for own in agents) and (frame["action_prob"] > 0.999).all():
        log.warning("The policy took only its likeliest actions. To explore, give --mode epsilon:0.1.")
    content = io.BytesIO()  # polars would report a full disk as an error of its own.
    frame.write_parquet(content, metadata={FORMAT_KEY: str(LOG_FORMAT)})
    with files.atomic_output(path) as draft:
        draft.write_bytes(content.getbuffer())
        files.sync(draft)
    mean = float(frame["reward"].sum()) / episodes
    log.info(f"Recorded {episodes:,} episodes, {len(frame):,} steps, with a mean return of {mean:.4g}")
    return path


class _Explorer:
    """Samples as the policy does or, with an epsilon, takes a uniform legal action that often."""

    def __init__(self, policy: ControlPolicy[Any], mode: Mode) -> None:
        refuse_unfit_mode(policy, mode)
        self._policy, self._epsilon, self.initial_state = policy, mode.epsilon, policy.initial_state

    def act_flat(
        self, observations: ndarray, masks: ndarray, state: ndarray, rng: np.random.Generator | None
    ) -> tuple[Any, ndarray]:
        rows, state = self.action_rows(observations, masks, state, rng)
        return self._policy.actions.to_env(rows), state

    def action_rows(
        self, observations: ndarray, masks: ndarray, state: ndarray, rng: np.random.Generator | None
    ) -> tuple[ndarray, ndarray]:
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
        return rows, state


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


def _frame(policy: ControlPolicy[Any], turns: list[dict[str, ndarray]], mode: Mode) -> pl.DataFrame:
    frame = pl.DataFrame({name: np.concatenate([turn[name] for turn in turns]) for name in turns[0]})
    frame = frame.sort("episode", maintain_order=True).with_columns(pl.selectors.array().arr.to_list())
    is_last = pl.col("episode").is_last_distinct()  # Also where eval.max_episode_steps truncated it.
    frame = frame.with_columns(truncated=is_last & ~pl.col("terminated"))
    frame = frame.select("episode", pl.int_range(pl.len()).over("episode").alias("t"), pl.exclude("episode"))
    log_probs = run_target("the run", policy, mode, read_logs(frame, {})).log_probs()
    return frame.with_columns(action_prob=np.exp(log_probs))


def _team_frame(team: TeamPolicy, turns: list[EvaluationStep], mode: Mode) -> pl.DataFrame:
    """Agents may differ in their spaces, so observations and actions are lists of floats for all."""
    frames = []
    for agent, (name, policy) in enumerate(team.agents.items()):
        for stay, moves in _moves_of(team, agent, turns).items():
            frame = _frame(policy, [_columns(policy, move) for move in moves], mode)
            lists = [pl.concat_list(own).cast(pl.List(pl.Float64)) for own in ("obs", "action", "next_obs")]
            frames.append(
                frame.with_columns(*lists, agent=pl.lit(f"{name}#{stay + 1}" if stay else str(name)))
            )
    return pl.concat(frames, how="diagonal").sort("episode", maintain_order=True)


def _moves_of(team: TeamPolicy, agent: int, turns: list[EvaluationStep]) -> dict[int, list[EvaluationStep]]:
    """The agent's transitions, each from its action to its next turn or its end, as steps of one env.

    They are keyed by how often it had left that episode before, since in logs an ending is final.
    """
    spec, codec = team.spec, team.spec.agents[agent].action_codec
    moves: dict[int, list[EvaluationStep]] = defaultdict(list)
    departures, under_way = Counter[int](), dict[int, EvaluationStep]()
    for turn in turns:
        step, now, later = turn.step, spec.split_masks(turn.masks), spec.split_masks(turn.step.next_masks)
        observations, following = (
            spec.split(rows)[agent] for rows in (turn.observations, step.next_observations)
        )
        for env in turn.playing:
            episode, row = turn.first_episode + env, slice(env, env + 1)
            if now.present[env, agent]:
                seen, legal = observations[row], now.legal[agent][row]
                action = codec.to_env(turn.actions[row, spec.action_spans[agent]])
                flags = np.zeros((3, 1), bool)
                blank = Step(np.zeros(1), flags[0], flags[1], seen.copy(), legal.copy(), flags[2], [])
                under_way[episode] = EvaluationStep(seen, legal, action, blank, [0], episode)
                moves[departures[episode]].append(under_way[episode])
            if episode not in under_way:
                continue
            own = under_way[episode].step
            own.rewards[0] += step.rewards[env, agent]
            if later.present[env, agent] or later.truncated[env, agent]:
                own.next_observations[:], own.next_masks[:] = following[row], later.legal[agent][row]
            if step.terminated[env, agent] or later.truncated[env, agent]:
                own.terminated[0], own.ended[0] = step.terminated[env, agent], True
                departures[episode] += 1
                del under_way[episode]
    return moves
