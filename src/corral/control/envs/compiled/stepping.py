"""One step of one env, with all that Corral adds to it: the time limit, the reset and the checks."""

import math
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import flatdim
from numpy import ndarray

from corral.control.envs.compiled.env import CompiledEnv, action_dtype, agent_spaces, joined_dtype
from corral.control.envs.compiled.lowering import generator_at, plain, store
from corral.control.envs.conventions import SUCCESS_KEYS
from corral.fused.envs import ENDED, REWARD, TERMINATED
from corral.fused.jit import kernel, subkernel
from corral.fused.tasks import Task, run, task

# The further columns of `EnvTable.outcomes`, which sum up an episode that has ended.
RETURN, LENGTH, SUCCESS, SUCCESS_ONCE = range(ENDED + 1, ENDED + 5)
FIRST_INFO = SUCCESS_ONCE + 1
"""From here on, the sum and the latest value of each number of `info`, and then each agent's reward."""
UNSAID = -1
"""The success of an env that has no such `info`."""

# What `step_env` is asked to do.
POLICY_STEP, GIVEN_STEP, RESET = range(3)

# A row's status. The first two stay if the env's own code raises, or gives too few or too many numbers.
INTACT, ADVANCING, STARTING, BAD_ACTION, BAD_VALUE = range(5)

CACHE_LINE = 64
_NO_LIMIT = 2**62


def reward_columns(env: CompiledEnv) -> slice:
    first = FIRST_INFO + 2 * len(env.info_keys)
    return slice(first, first + len(agent_spaces(env.action_space)))


def outcome_columns(env: CompiledEnv) -> int:
    per_line = CACHE_LINE // 8
    return math.ceil(reward_columns(env).stop / per_line) * per_line


def row_dtype(env: CompiledEnv, options: int) -> np.dtype:
    """All that one env keeps between steps, and its scratch space, in whole cache lines."""
    action = np.dtype((action_dtype(env), joined_dtype(env.action_space).shape))
    width, state_size = math.prod(action.shape), env.state_size
    fields = np.dtype(
        [
            ("state", np.float64, (state_size,)),
            ("counter", np.uint64, (1,)),
            ("return", np.float64),
            ("length", np.int64),
            ("status", np.int64),
            ("info_sums", np.float64, (max(len(env.info_keys), 1),)),
            ("succeeded", np.bool_),
            # As they were before the latest call of the env's code, so that Python can repeat a failure.
            ("state_before", np.float64, (state_size,)),
            ("counter_before", np.uint64, (1,)),
            ("flat_action", action.base, (width,)),
            ("rounded_action", joined_dtype(env.action_space).base, (width,)),
            ("scratch_action", action.base, (width,)),
            ("observation", joined_dtype(env.observation_space).base, (flatdim(env.observation_space),)),
            ("mask", np.float64, (max(options, 1),)),
            ("info", np.float64, (max(len(env.info_keys), 1),)),
        ],
        align=True,
    )
    layout = {name: own[:2] for name, own in (fields.fields or {}).items()}
    layout["action"] = action, layout["scratch_action"][1]  # The same memory, in the space's shape.
    formats, offsets = zip(*layout.values(), strict=True)
    size = -(-fields.itemsize // CACHE_LINE) * CACHE_LINE
    return np.dtype(
        {"names": list(layout), "formats": formats, "offsets": offsets, "itemsize": size}, align=True
    )


def settings_for(env: CompiledEnv, limit: int | None) -> ndarray:
    """One record for all the envs. `success` is that number's place in `info`, or `UNSAID`."""
    keys = env.info_keys
    settings = {
        "limit": min(limit or _NO_LIMIT, env.max_episode_steps or _NO_LIMIT),
        "infos": len(keys),
        "agents": len(agent_spaces(env.action_space)),
        "success": next((keys.index(key) for key in SUCCESS_KEYS if key in keys), UNSAID),
        "bootstraps_on_success": 0,
    }
    return np.array([tuple(settings.values())], [(name, np.int64) for name in settings])


def env_at(attributes: Any) -> Any:
    """The env's `self`. Each compiled env replaces this, in its own copy of `step_env`."""
    return attributes


def step_env(
    index: int,
    mode: int,
    attributes: Any,
    rows: ndarray,
    settings: ndarray,
    scaling: ndarray,
    choices: ndarray,
    actions: ndarray,
    observations: ndarray,
    masks: ndarray,
    outcomes: ndarray,
    next_observations: ndarray,
    next_masks: ndarray,
) -> int:
    """`scaling` holds the centre, scale, low and high of each action, and `choices` the options of each."""
    env, row, rules, outcome = env_at(attributes[index]), rows[index], settings[0], outcomes[index]
    state, rng = plain(row["state"]), generator_at(row["counter"])
    if row["status"] != INTACT:
        return 1
    if mode != RESET:
        action = plain(row["flat_action"])
        if mode == POLICY_STEP and not _decode(actions[index], scaling, plain(row["rounded_action"]), action):
            row["status"] = BAD_ACTION
            return 1
        _copy(action, plain(row["scratch_action"]))  # The env may edit its action.
        _copy(state, plain(row["state_before"]))
        row["counter_before"][0], row["status"] = row["counter"][0], ADVANCING
        first = FIRST_INFO + 2 * rules["infos"]
        fits, terminated = _advance(env, row, rng, outcome[first : first + rules["agents"]])
        outcome[REWARD] = outcome[first]
        for agent in range(1, rules["agents"]):
            outcome[REWARD] += outcome[first + agent]
        if not fits or not _look(env, row, masks.shape[1], rules["infos"]):
            return 1
        if not _are_flags(plain(row["mask"]), next_masks[index]):
            return 1
        is_finite = _are_finite(plain(row["observation"]), next_observations[index])
        if not (is_finite and math.isfinite(outcome[REWARD])):
            row["status"] = BAD_VALUE
            return 1

        success = UNSAID if rules["success"] == UNSAID else int(row["info"][rules["success"]] >= 1)
        ended = bool(terminated) or row["length"] + 1 >= rules["limit"]
        outcome[ENDED] = ended
        outcome[TERMINATED] = bool(terminated) and not (success == 1 and rules["bootstraps_on_success"] == 1)
        outcome[RETURN], outcome[LENGTH] = row["return"] + outcome[REWARD], row["length"] + 1
        outcome[SUCCESS], outcome[SUCCESS_ONCE] = success, success == 1 or row["succeeded"]
        for key in range(rules["infos"]):
            outcome[FIRST_INFO + 2 * key] = row["info_sums"][key] + row["info"][key]
            outcome[FIRST_INFO + 2 * key + 1] = row["info"][key]

    is_new = mode == RESET or outcome[ENDED] != 0
    if is_new:
        for entry in range(len(state)):
            state[entry] = 0.0
        row["counter_before"][0], row["status"] = row["counter"][0], STARTING
        if env.start(state, rng) is not None or not _look(env, row, masks.shape[1], rules["infos"]):
            return 1
    if not _are_flags(plain(row["mask"]), masks[index]):
        return 1
    is_finite = _are_finite(plain(row["observation"]), observations[index])
    if not (is_finite and _allow_action(masks[index], choices)):
        row["status"] = BAD_VALUE
        return 1
    row["return"] = 0.0 if is_new else outcome[RETURN]
    row["length"] = 0 if is_new else row["length"] + 1
    row["succeeded"] = not is_new and outcome[SUCCESS_ONCE] != 0
    for key in range(rules["infos"]):
        row["info_sums"][key] = 0.0 if is_new else outcome[FIRST_INFO + 2 * key]
    row["status"] = INTACT
    return 0


@partial(subkernel, _nrt=True, fastmath=False)  # It frees the arrays that the env returns.
def _advance(env: Any, row: Any, rng: Any, rewards: ndarray) -> tuple[bool, bool]:
    """Whether there was a reward for each agent, and whether the episode has terminated."""
    reward, terminated = env.advance(plain(row["state"]), plain(row["action"]), rng)
    return store(rewards, reward) == len(rewards), bool(terminated)


@partial(subkernel, _nrt=True, fastmath=False)
def _look(env: Any, row: Any, masks: int, infos: int) -> bool:
    """Ask the env about its state. False if an answer has the wrong size."""
    state, observation = plain(row["state"]), plain(row["observation"])
    fits = store(observation, env.observe(state)) == len(observation)
    fits &= store(plain(row["mask"]), env.mask(state)) == masks or not masks
    return fits & (store(plain(row["info"]), env.info(state)) == infos)


def _exact(function: Any) -> Any:
    return subkernel(function, fastmath=False, forceinline=True)


@_exact
def _decode(policy_row: ndarray, scaling: ndarray, rounded: ndarray, action: ndarray) -> bool:
    """As `action_codec.to_env`. False if the policy gave NaN or infinity."""
    for entry in range(len(action)):
        if not math.isfinite(policy_row[entry]):
            return False
        scaled = scaling[0, entry] + scaling[1, entry] * policy_row[entry]
        rounded[entry] = min(max(scaled, scaling[2, entry]), scaling[3, entry])
        action[entry] = rounded[entry]
    return True


@_exact
def _copy(values: ndarray, out: ndarray) -> None:
    for entry in range(len(values)):
        out[entry] = values[entry]


@_exact
def _are_finite(values: ndarray, out: ndarray) -> bool:
    """Also copies them."""
    is_finite = True
    for entry in range(len(values)):
        out[entry] = values[entry]
        is_finite &= math.isfinite(out[entry])
    return is_finite


@_exact
def _are_flags(values: ndarray, out: ndarray) -> bool:
    """Also copies them."""
    for entry in range(len(out)):
        if values[entry] != 0 and values[entry] != 1:
            return False
        out[entry] = values[entry] == 1
    return True


@_exact
def _allow_action(mask: ndarray, choices: ndarray) -> bool:
    first = 0
    for choice in range(len(choices) if len(mask) else 0):
        is_legal = False
        for option in range(first, first + choices[choice]):
            is_legal |= mask[option]
        if not is_legal:
            return False
        first += choices[choice]
    return True


@task
def without_raising(index: int, step: Task) -> int:
    """Gives 1 for any failure of `step`. A task whose code raises would give a negative number."""
    return int(run(step, index) != 0)


@kernel
def run_all(task: int, count: int) -> bool:
    """Run the task at that address for each env. Whether all came through."""
    for index in range(count):  # noqa: SIM110 (Numba has no generator expressions)
        if run(task, index):
            return False
    return True
