"""Compiled envs behind `Envs`. They step from Python, and offer compiled loops their table."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium.utils.seeding import np_random
from numpy import ndarray

from corral.control.config.base import InfoConfig
from corral.control.envs.base import Episode, Step
from corral.control.envs.compiled import stepping
from corral.control.envs.compiled.env import (
    CompiledEnv,
    Unsuitable,
    agent_spaces,
    check_declarations,
    has_mask,
    stand_at,
)
from corral.control.envs.compiled.generator import first_counter
from corral.control.envs.compiled.program import Program
from corral.control.envs.compiled.stepping import BAD_ACTION, BAD_VALUE, INTACT, STARTING
from corral.control.envs.conventions import MASK_KEY, check_finite
from corral.control.envs.single import SingleAgentEnvs
from corral.control.spaces.actions import checked_actions
from corral.core.errors import CorralError, InputError, suggest
from corral.core.log import log, warn_once
from corral.core.protocols import State
from corral.fused.envs import ENDED, REWARD, TERMINATED, EnvTable
from corral.fused.native import aligned_zeros
from corral.fused.tasks import Task

STATE_KEY = "compiled_envs"

_SAVED_FIELDS = ("state", "counter", "return", "length", "info_sums", "succeeded")
_DECLARATIONS = ("observation_space", "action_space", "state_size", "max_episode_steps", "info_keys")
_CHECKED_STEPS = 20
_SUCCESSES = (False, True, None)  # By the column's value, of which UNSAID is the last.


class CompiledEnvs(SingleAgentEnvs):
    """All state is in `table` and in the rows behind it, so compiled loops can step it unannounced."""

    twin_of: str | None = None
    """The id of the real env, if these stand in for one."""

    def __init__(
        self, envs: Sequence[CompiledEnv], obey_masks: bool, limit: int | None = None, identity: str = ""
    ) -> None:
        """`limit` is a time limit besides the envs' own. A checkpoint fits only the same `identity`."""
        first = envs[0]
        check_declarations(first)
        super().__init__(len(envs), first.observation_space, first.action_space, obey_masks)
        self._envs = envs
        self._refuse_if_unsuitable()
        self.mask_source = "info" if self._may_mask and has_mask(first) else None
        self.program = Program(envs, bool(self.mask_source))
        self._identity = f"{self.program.digest} {identity}"
        self._info_columns: dict[str, int] = {}
        self._reward_columns = stepping.reward_columns(first)
        self._settings = stepping.settings_for(first, limit)

        count, codec, size = self.count, self.action_codec, self.observation_codec.size
        options = sum(codec.sizes) if self.mask_source else 0
        self._rows = rows = aligned_zeros((count,), stepping.row_dtype(first, options))
        self.returns, self.lengths, self.succeeded = rows["return"], rows["length"], rows["succeeded"]
        self._observations = aligned_zeros((count, size), np.float32)
        self._masks = aligned_zeros((count, options), bool)
        arrays = {
            "actions": aligned_zeros((count, codec.width), np.float32),
            "observations": self._observations,
            "masks": self._masks,
            "outcomes": aligned_zeros((count, stepping.outcome_columns(first)), np.float64),
            "next_observations": aligned_zeros((count, size), np.float32),
            "next_masks": aligned_zeros((count, options), bool),
        }

        arguments = rows, self._settings, self._scaling(), np.array(codec.sizes, np.int64), *arrays.values()
        try:
            step = self.program.bind(stepping.POLICY_STEP, *arguments)
        except InputError:
            self._try_in_python()  # Code that does not compile may be simply wrong, and Python says so best.
            raise
        self.table = EnvTable(stepping.without_raising.bind(step), **arrays)
        self._step_given = self.program.bind(stepping.GIVEN_STEP, *arguments)
        self._start = self.program.bind(stepping.RESET, *arguments)

    # Copies, since the table's arrays change in place. Only the base's __init__ sets them.

    @property
    def observations(self) -> ndarray:
        return self._observations.copy()

    @observations.setter
    def observations(self, blank: ndarray) -> None:
        self._observations = blank

    @property
    def masks(self) -> ndarray:
        return self._masks.copy()

    @masks.setter
    def masks(self, blank: ndarray) -> None:
        self._masks = blank

    @property
    def bootstraps_on_success(self) -> bool:
        return bool(self._settings["bootstraps_on_success"][0])

    @bootstraps_on_success.setter
    def bootstraps_on_success(self, bootstraps: bool) -> None:
        self._settings["bootstraps_on_success"] = bootstraps

    def track(self, wanted: Sequence[InfoConfig]) -> None:
        keys = list(self._envs[0].info_keys)
        for own in wanted:
            if own.key not in keys:
                raise InputError(f"log.info: the env's info_keys lack '{own.key}'.{suggest(own.key, keys)}")
            self._info_columns[own.key] = (
                stepping.FIRST_INFO + 2 * keys.index(own.key) + (own.reduce == "last")
            )

    def step(self, actions: ndarray) -> Step:
        return self._step(actions)[0]  # The compiled step has done the base's checks and bookkeeping.

    def step_rows(self, rows: ndarray) -> Step:
        """As `step`, with actions as a policy samples them."""
        self.table.actions[:] = rows
        return self._run(self.table.step)

    def shares(self) -> ndarray:
        """Each agent's reward in the latest step: [envs, agents]."""
        return self.table.outcomes[:, self._reward_columns].copy()

    def episodes(self, indices: ndarray, outcomes: ndarray) -> list[Episode]:
        """From the numbers of envs, and their rows of `table.outcomes` at steps that ended an episode."""
        counts = outcomes[:, stepping.LENGTH : stepping.SUCCESS_ONCE + 1].astype(np.int64).T.tolist()
        columns = zip(
            np.asarray(indices).tolist(), outcomes[:, stepping.RETURN].tolist(), *counts, strict=True
        )
        episodes = [
            Episode(env, reward, length, _SUCCESSES[success], success_once=once == 1)
            for env, reward, length, success, once in columns
        ]
        if not self._info_columns:
            return episodes
        return [
            episode._replace(info={key: row[column] for key, column in self._info_columns.items()})
            for episode, row in zip(episodes, outcomes.tolist(), strict=True)
        ]

    def raise_failure(self) -> None:
        """After `table.step` gave other than 0, raise what an ordinary env would have."""
        index = int(np.flatnonzero(self._rows["status"])[0])
        status = self._rows["status"][index]
        if status == BAD_ACTION:
            checked_actions(np.array(math.nan))
        if status == BAD_VALUE:
            check_finite(self.table.outcomes[:, REWARD], "reward", self.lengths)
            check_finite(self.table.next_observations, "observation", self.lengths)
            self._check_next_inputs()
        # Compiled code keeps no traceback, so Python repeats the call. NumPy alone lets a division by 0 pass.
        for on_division in ("ignore", "raise"):
            with np.errstate(divide=on_division, invalid=on_division):
                self._repeat(index, status == STARTING)
        raise CorralError(
            f"Env {index} failed in compiled code, {self.lengths[index]} steps into an episode, "
            "and the same step works in Python. Set env.compiled=false to run it as Python."
        )

    def check_against_python(self) -> None:
        """Numba differs from Python in corners, such as an integer's overflow. Reset the envs afterwards."""
        rng, table, env, row = np.random.default_rng(0), self.table, self._envs[0], self._rows[0]
        self._try_in_python()  # There a mistake has a line, and Ctrl-C stops an endless loop.
        self.reset(0)
        is_still = True
        for _ in range(_CHECKED_STEPS):
            table.actions[:1] = self.action_codec.uniform(rng, table.masks[:1])
            before = row["state"].copy()
            stand_at(env, before, row["counter"])
            if table.step(0):
                return  # The run will meet this too, and report it as it does for any env.
            observation, reward, *_ = env.step(row["flat_action"])
            is_one_step_episode = table.outcomes[0, ENDED] and table.outcomes[0, stepping.LENGTH] == 1
            is_still = is_still and not is_one_step_episode and np.array_equal(env.state, before)
            if table.outcomes[0, ENDED]:
                env.reset()
            _check_same(env, "reward", self.shares()[0], reward)
            _check_same(
                env, "observation", table.next_observations[0], self.observation_codec.flatten(observation)
            )
            _check_same(env, "state", row["state"], env.state)
        if is_still:
            warn_once(
                f"{type(env).__name__}.advance left the state as it was in {_CHECKED_STEPS} steps. "
                "It must change it in place: write `state[:] = ...`, not `state = ...`."
            )

    def _members(self) -> Sequence[Any]:
        if self.twin_of:
            raise InputError(
                f"This run trains on a compiled twin of {self.twin_of}, which lacks the real env's "
                "attributes and methods. Set env.compiled=false."
            )
        for env, row in zip(self._envs, self._rows, strict=True):
            stand_at(env, row["state"], row["counter"])
        return self._envs

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        with self._following_edits():
            return super()._call(name, args, kwargs)

    def _set_attr(self, name: str, value: Any) -> None:
        is_float = isinstance(getattr(self._envs[0], name, None), float)
        with self._following_edits():
            super()._set_attr(name, float(value) if is_float and type(value) is int else value)

    @contextmanager
    def _following_edits(self) -> Iterator[None]:
        """Compiled code gets new attributes, but not a new state or new declarations."""
        before = [[getattr(env, name) for name in _DECLARATIONS] for env in self._envs]
        yield
        try:
            for env, declared, state in zip(self._envs, before, self._rows["state"], strict=True):
                if [getattr(env, name) for name in _DECLARATIONS] != declared:
                    raise Unsuitable(f"its {', '.join(_DECLARATIONS)} are fixed")
                if not np.array_equal(env.state, state, equal_nan=True):
                    raise Unsuitable("only start() and advance() may change its state")
            self.program.read_attributes()
        except Unsuitable as reason:
            raise InputError(
                f"The compiled env cannot take that change: {reason}. Set env.compiled=false."
            ) from None

    def first_env(self) -> CompiledEnv:
        stand_at(self._envs[0], self._rows["state"][0], self._rows["counter"][0])
        return self._envs[0]

    def describe(self, asked_for: int) -> None:
        as_twin = f"Training on a compiled twin of {self.twin_of}. Evaluation plays the real env."
        log.info(as_twin if self.twin_of else "Stepping the env as compiled code")
        super().describe(asked_for)

    def state_dict(self) -> State:
        if not self.is_open or self._rows["status"].any():  # An env that failed is halfway through a step.
            return {}
        arrays = {name: array.copy() for name, array in self._saved_arrays().items()}
        return {STATE_KEY: {"identity": self._identity, **arrays}}

    def restore(self, state: State) -> bool:
        saved, arrays = state.get(STATE_KEY, {}), self._saved_arrays()
        if saved.get("identity") != self._identity:
            return False
        if any(saved[name].shape != array.shape for name, array in arrays.items()):
            return False
        for name, array in arrays.items():
            array[...] = saved[name]
        self._rows["status"] = INTACT
        return True

    def _saved_arrays(self) -> dict[str, ndarray]:
        arrays = {name: self._rows[name] for name in _SAVED_FIELDS}
        arrays["counter"] = arrays["counter"].view(np.int64)  # Not every torch can store uint64.
        return arrays | {"observations": self._observations, "masks": self._masks}

    def _close(self) -> None:
        for env in self._envs:
            env.close()

    def _reset(self, seed: int) -> None:
        # As each env's own `reset` would, so that a seed gives the same episodes in Python.
        self._rows["counter"][:, 0] = [
            first_counter(np_random(seed + index)[0]) for index in range(self.count)
        ]
        self._rows["status"] = INTACT
        # The checks for a failure read all rows, and some may not be reached.
        self.table.outcomes[:], self.table.next_observations[:], self._observations[:] = 0, 0, 0
        self._masks[:] = True
        if not stepping.run_all(self._start.address, self.count):
            self.raise_failure()

    def _step(self, actions: ndarray) -> tuple[Step, dict[int, bool | None]]:
        self._rows["flat_action"] = actions.reshape(self.count, -1)
        return self._run(self._step_given), {}

    def _run(self, step: Task) -> Step:
        table = self.table
        if not stepping.run_all(step.address, self.count):
            self.raise_failure()
        outcomes = table.outcomes
        terminated, ended = outcomes[:, TERMINATED] != 0, outcomes[:, ENDED] != 0
        indices = ended.nonzero()[0]
        episodes = self.episodes(indices, outcomes[indices]) if len(indices) else []
        following = table.next_observations.copy(), table.next_masks.copy()
        return Step(outcomes[:, REWARD].copy(), terminated, ended, *following, self._all_valid, episodes)

    def _refuse_if_unsuitable(self) -> None:
        first = self._envs[0]
        if self.observation_codec.images:
            raise Unsuitable("its observations are images")
        if any(
            part.dtype == np.float16
            for part in agent_spaces(first.observation_space) + agent_spaces(first.action_space)
        ):
            raise Unsuitable("it has a space of float16")
        if self.action_codec.box and self.action_codec.choices:
            raise Unsuitable("some of its agents have discrete actions, and others a Box")
        for name in _DECLARATIONS:
            own = getattr(first, name)
            if any((other := getattr(env, name)) is not own and other != own for env in self._envs):
                raise Unsuitable(f"its copies differ in {name}")

    def _scaling(self) -> ndarray:
        if box := self.action_codec.box:
            return np.array([box.center, box.scale, box.low, box.high])
        codec = self._choices
        return np.array([codec.starts, np.ones(codec.width), codec.starts, codec.starts + codec.sizes - 1.0])

    def _repeat(self, index: int, is_start: bool) -> None:
        env, row = self._envs[index], self._rows[index]
        stand_at(env, row["state_before"], row["counter_before"])
        info = env.reset()[-1] if is_start else env.step(row["flat_action"])[-1]
        if self.mask_source:
            self._choices.flatten_mask(info[MASK_KEY])

    def _try_in_python(self) -> None:
        env = self._envs[0]
        info = env.reset(seed=0)[1]
        mask = self._choices.flatten_mask(info[MASK_KEY]) if self.mask_source else np.ones(0, bool)
        codec = self.action_codec
        env.step(codec.split(codec.to_env(codec.uniform(np.random.default_rng(0), mask[None])))[0])


def _check_same(env: CompiledEnv, name: str, compiled: Any, expected: Any) -> None:
    if not np.allclose(expected, compiled, rtol=1e-4, atol=1e-5, equal_nan=True):
        raise InputError(
            f"{type(env).__name__} gives the {name} {compiled} when compiled, and {expected} in Python. "
            "Compiled integers overflow at 64 bits, and an integer to a negative power is 0. "
            "Use floats there, or set env.compiled=false to run it as Python."
        )
