"""The logs that a run learns from, dealt by cluster into those to train on, to choose on and to judge on."""

import math
from contextlib import closing
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy import ndarray

from corral.control.config.off_policy import ReplayConfig
from corral.control.config.offline import OfflineConfig
from corral.control.envs.base import AgentSpec
from corral.control.envs.make import one_python_env
from corral.control.networks.base import control_device
from corral.control.offline import columns as table
from corral.control.offline import fitting
from corral.control.offline.policy import OfflinePolicy
from corral.control.offline.seen import SeenEpisodes
from corral.control.replay import kernels
from corral.control.replay.priorities import NO_TREE
from corral.control.replay.sampling import Replay
from corral.control.spaces.actions import action_codec
from corral.control.spaces.observations import ObservationCodec
from corral.control.spaces.storage import space_from_state
from corral.core.errors import InputError
from corral.core.log import log
from corral.core.protocols import State
from corral.data.leaks import outcome_warnings
from corral.data.logs import Logs, Wanted, read_logs
from corral.data.logs.roles import by_role, mapped_by
from corral.runtime.hardware import free_memory
from corral.runtime.parts import AlgorithmPart
from corral.runtime.storage.policies import find_init_from

TRAIN, VALIDATION, TEST = range(3)
MAX_OPTIONS = 4096
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_HOW = "logs.columns."
_FEWEST_UPDATES, _MOST_UPDATES = 10, 1_000
_KEPT_OBSERVATIONS, _ROWS_AT_ONCE = 4096, 2**16


class TrainingLogs(AlgorithmPart):
    def __init__(self, algorithm: Any, *, learns_values: bool) -> None:
        """Learning values takes rewards, and only the steps whose outcome the logs show."""
        super().__init__(algorithm)
        config, files = self.config, self.config.logs
        wanted = Wanted(in_order=bool(config.env.id), gaps=not config.env.id, rewards=learns_values)
        with mapped_by(_HOW):
            logs = read_logs(files.path, files.columns, wanted, files.policy_batch)
        _review(logs, config)
        uses = _deal(logs.episodes.clusters, *config.held_out_shares())
        is_trained = logs.episodes.by_row(uses == TRAIN)
        self.policy, steps = _policy_and_steps(logs, is_trained, config)
        self.policy.remember(SeenEpisodes(*self.policy.fingerprints_in(logs, "the env"), uses != TEST))
        self.choosing = logs.take(uses == VALIDATION) if (uses == VALIDATION).any() else None
        """The logs on which the best checkpoint is chosen."""
        del logs
        is_trained &= steps.is_whole | (not learns_values)
        if not is_trained.any():
            raise InputError("No step of the logs shows what came after it. Give next_obs, or ending flags.")
        self.replay = _replay(steps, is_trained, self.policy.spec, config.gamma)
        self._observations = steps.observations
        self._fit_normalizer(is_trained)
        each_pass = math.ceil(len(self.replay) / config.minibatch_size)
        self.updates_per_step = config.updates_per_step or min(max(each_pass, _FEWEST_UPDATES), _MOST_UPDATES)
        counts = np.bincount(uses, minlength=3)
        log.info(
            f"Episodes: {counts[TRAIN]:,} to train on, {counts[VALIDATION]:,} for validation and "
            f"{counts[TEST]:,} kept for `corral ope`. "
            f"A training step is {self.updates_per_step:,} updates."
        )

    def _fit_normalizer(self, is_trained: ndarray) -> None:
        preprocessor = self.policy.preprocessor
        if not (normalizer := preprocessor.normalizer):
            return
        for start in range(0, len(is_trained), _ROWS_AT_ONCE):
            valid = is_trained[start : start + _ROWS_AT_ONCE]
            normalizer.merge(preprocessor.moments_of(self._observations[start:][: len(valid)], valid))
        state = normalizer.state_dict()
        for span in preprocessor.codec.categories:  # Standardising would magnify the rarest the most.
            state["mean"][span], state["variance"][span] = 0, 1
        normalizer.load_state_dict(state)

    def state_dict(self) -> State:
        """A few observations, on which SAC can imitate the policy without the logs."""
        if self.policy.actions.choices or self.policy.preprocessor.codec.images:
            return {}
        rows, _ = self.replay.sample(np.random.default_rng(0), _KEPT_OBSERVATIONS, 1.0)
        return {"observations": self._observations[np.unique(rows)]}


def _review(logs: Logs, config: OfflineConfig) -> None:
    fitting.require_roles(logs, "Training", _HOW)
    for role in "action", "reward":
        if both := [name for name in logs.roles.get(role, ()) if name in logs.roles["obs"]]:
            raise InputError(
                f"obs holds '{both[0]}', the {role}, which is not known before acting. Take it out."
            )
    if logs.positions is not None:
        raise InputError("A policy here takes one action at a time. Put the position in obs instead.")
    if "reward" not in logs.roles and config.held_out_shares()[0]:
        raise InputError(
            f"Choosing a checkpoint needs rewards. Name their column with {_HOW}reward=NAME, or give an "
            "env, or keep the last checkpoint with eval.episodes=0."
        )
    for note in logs.notes:
        log.info(note)
    for warning in (*logs.warnings, *outcome_warnings(logs)):
        log.warning(warning)


def _deal(clusters: ndarray, validation_share: float, test_share: float) -> ndarray:
    """Each episode's use. It stays the same for any seed, and when rows are added at the end."""
    firsts = np.unique(clusters, return_index=True)[1]
    points = (np.argsort(np.argsort(firsts)) * _GOLDEN_RATIO + 0.3) % 1  # Spread evenly, with no period.
    uses = np.where(
        points < test_share, TEST, np.where(points < test_share + validation_share, VALIDATION, TRAIN)
    )
    if len(set(uses)) < 1 + bool(validation_share) + bool(test_share):
        raise InputError(
            f"The logs have too few episodes or clusters to hold some out: {len(uses)}. Log more, or set "
            "logs.test_share=0 and eval.episodes=0."
        )
    return uses[clusters]


def _policy_and_steps(
    logs: Logs, is_trained: ndarray, config: OfflineConfig
) -> tuple[OfflinePolicy, fitting.LoggedSteps]:
    assert logs.states
    if config.env.id:
        with closing(one_python_env(config)) as envs:
            spec = envs.spec._replace(device=None)
        if logs.masks.shape[1] and config.env.action_masks:
            spec = spec._replace(mask_source=spec.mask_source or "info")
        policy = OfflinePolicy(spec, config.model, config.normalize_observations)
        steps = fitting.steps_for_env(logs, spec, config.clip_rewards, _HOW)
    else:
        columns, action_space, action_names = _inherited_spaces(config) or (
            table.columns_of(logs.states.names, logs.states.values, is_trained.nonzero()[0]),
            *_action_space(logs, config.logs.actions),
        )
        codec, actions = ObservationCodec(table.space_of(columns)), action_codec(action_space)
        _check_fits(len(logs.masks), codec)
        spec = AgentSpec(codec, actions, "info" if logs.masks.shape[1] else None)
        policy = OfflinePolicy(spec, config.model, config.normalize_observations)
        policy.columns, policy.action_names = columns, action_names
        if logs.masks.shape[1] not in (0, sum(actions.sizes)):
            problem = f"it has {logs.masks.shape[1]} entries, and the actions are {action_space}."
            logs.refuse(0, "action_mask", f"{problem} {fitting.MASK_ORDER}")
        numbers = policy.values_in(logs, "the policy"), policy.actions_in(logs)
        if actions.choices and not (is_known := actions.choices.holds(numbers[1])).all():
            logs.refuse(
                int(is_known.argmin()), "action", "the policy of init_from does not have this action."
            )
        steps = fitting.steps_of(logs, spec, *numbers, config.clip_rewards)
        named = f": {', '.join(map(str, action_names[:8]))}" if action_names else ""
        log.info(f"From the logs: {codec.size:,} inputs, and actions in {action_space}{named}")
    policy.roles = by_role(config.logs.columns) | {"obs": logs.roles["obs"]}
    policy.network.to(control_device(config, policy.network))
    return policy, steps


def _inherited_spaces(config: OfflineConfig) -> tuple[list[table.Column], Space, list[Any]] | None:
    """The policy of `init_from` keeps its own, whatever texts and amounts these logs have."""
    start = find_init_from(config)
    state = start.held_policy() if start else {}
    if not state.get("logs", {}).get("columns"):
        return None
    columns = [table.Column(**column) for column in state["logs"]["columns"]]
    return columns, space_from_state(state["action_space"]), state["logs"]["action_names"]


def _action_space(logs: Logs, kind: str) -> tuple[Space, list[Any]]:
    """And the actions' names, if they have any."""
    actions, masked = logs.actions, logs.masks.shape[1]
    assert actions is not None
    if actions.dtype == object and (kind == "continuous" or actions.shape[1] > 1):
        logs.refuse(0, "action", "an action that is continuous, or has several parts, must be numbers.")
    if kind == "auto":
        kind = "discrete" if logs.has_discrete_actions or logs.has_recurring_actions() else "continuous"
    if kind == "continuous":
        return spaces.Box(actions.min(0).astype(np.float32), actions.max(0).astype(np.float32)), []
    if actions.shape[1] > 1:
        if not logs.has_discrete_actions:
            logs.refuse(int((actions % 1 != 0).any(1).argmax()), "action", "its parts must be whole numbers.")
        starts = actions.min(0).astype(int)
        sizes = actions.max(0).astype(int) - starts + 1
        _check_options(int(sizes.sum()))
        return spaces.MultiDiscrete(sizes, start=starts), []
    names, _ = logs.action_names()
    if isinstance(names[0], int) and 0 <= names[0] <= names[-1] < masked:
        names = list(range(masked))
    _check_options(len(names))
    return spaces.Discrete(len(names)), [] if names == list(range(len(names))) else names


def _check_options(count: int) -> None:
    if count > MAX_OPTIONS:
        raise InputError(
            f"The logs have {count:,} different actions, over the limit of {MAX_OPTIONS:,}. If they are "
            "amounts, set logs.actions=continuous."
        )


def _check_fits(rows: int, codec: ObservationCodec) -> None:
    if not codec.is_vector and (needed := 4 * rows * codec.size) > free_memory():
        raise InputError(
            f"With an input for each text, the observations need {needed / 1e9:,.1f} GB, and "
            f"{free_memory() / 1e9:,.1f} GB is free. Leave the columns with the most values out of obs."
        )


def _replay(steps: fitting.LoggedSteps, is_trained: ndarray, spec: AgentSpec, gamma: float) -> Replay:
    """On the steps' own memory. Rewards get a root mean square of 1, so that their units do not matter."""
    rewards = steps.rewards
    if steps.terminated.all():  # Over one step, a constant added to every reward changes nothing either.
        rewards = rewards - rewards[is_trained].mean()
    rewards = (rewards / (np.sqrt(np.square(rewards[is_trained]).mean()) or 1)).astype(np.float32)
    rows = np.array([len(is_trained)])
    ring = kernels.Ring(steps.observations, steps.masks, is_trained, rows, NO_TREE)
    outcomes = rewards[:, None], steps.terminated[:, None], np.ones(len(rewards), bool)
    links = kernels.Links(steps.actions, *outcomes, steps.successors, is_trained, NO_TREE)
    return Replay(ring, links, spec, gamma, ReplayConfig())
