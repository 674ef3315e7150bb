"""Whether logs fit a policy's spaces, and their steps as the rows that training reads."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from gymnasium import Space
from numpy import ndarray

from corral.control.envs.base import AgentSpec
from corral.control.spaces import log_values
from corral.control.spaces.actions import ActionCodec, BoxActions
from corral.core.errors import InputError

if TYPE_CHECKING:  # A policy loads without the reader of logs.
    from corral.data.logs import Logs

MASK_ORDER = (
    "Entry j is for action j, or for the j-th of the names in sorted order. Other orders need numbers."
)
_CELLS_AT_ONCE = 2**20


class LoggedSteps(NamedTuple):
    observations: ndarray
    """With `masks`, a row for each state. The others have one for each step, whose state has its index."""
    masks: ndarray
    actions: ndarray
    rewards: ndarray
    terminated: ndarray
    successors: ndarray
    """The state that a step led to. Where the logs do not show that, its own."""
    is_whole: ndarray
    """Whether the logs show how it went on, or that it ended."""


def require_roles(logs: "Logs", owner: str, how: str) -> None:
    """`how` starts a mapping of a role, as `--column ` does."""
    for role, column in (("obs", logs.states), ("action", logs.actions)):
        if column is None:
            raise InputError(f"{owner} needs the logs' {role}. Name its column with {how}{role}=NAME.")


def observation_values(logs: "Logs", space: Space, owner: str) -> ndarray:
    """The logs' states as the flat numbers of `space`."""
    assert logs.states
    values = log_values.in_space_order(space, logs.states.as_numbers(), logs.states.names)
    if misfit := log_values.misfit(space, values):
        logs.refuse(misfit[0], "obs", f"{misfit[1]} So it does not fit the observations of {owner}.")
    return values


def check_actions(logs: "Logs", codec: ActionCodec, owner: str) -> None:
    assert logs.actions is not None
    if misfit := _misfit(codec, logs.actions):
        logs.refuse(misfit[0], "action", f"{misfit[1]} {owner} acts in {codec.space}.")
    if (width := logs.masks.shape[1]) not in (0, sum(codec.sizes)):
        logs.refuse(0, "action_mask", f"its {width} entries do not fit {codec.space}.")


def steps_for_env(logs: "Logs", spec: AgentSpec, clip_rewards: bool, how: str) -> LoggedSteps:
    require_roles(logs, "Training", how)
    values = observation_values(logs, spec.observation_codec.space, "the env")
    check_actions(logs, spec.action_codec, "The env")
    if spec.mask_source and not logs.masks.shape[1]:
        raise InputError(
            f"The env has action masks. Name their column with {how}action_mask=NAME, or set "
            "env.action_masks=false."
        )
    assert logs.actions is not None
    return steps_of(logs, spec, values, logs.actions, clip_rewards)


def steps_of(
    logs: "Logs", spec: AgentSpec, values: ndarray, actions: ndarray, clip_rewards: bool
) -> LoggedSteps:
    """`values` and `actions` are the logs' own, as numbers of the spaces."""
    codec, rows = spec.action_codec, _action_rows(spec.action_codec, actions)
    masks = logs.masks if spec.mask_source else logs.masks[:, :0]
    if masks.shape[1] and codec.choices:
        taken = rows[:, codec.width - codec.choices.width :].astype(int) + np.cumsum((0, *codec.sizes[:-1]))
        if not (is_legal := np.take_along_axis(masks[: len(rows)], taken, 1).all(1)).all():
            logs.refuse(
                int(is_legal.argmin()), "action_mask", f"it forbids the action that was taken. {MASK_ORDER}"
            )
    terminated = np.zeros(len(rows), bool)
    terminated[logs.episodes.lasts[logs.episodes.is_ended]] = True
    is_known = logs.next_states >= 0
    return LoggedSteps(
        observations=_observation_rows(logs, spec, values),
        masks=np.ascontiguousarray(masks),
        actions=rows,
        rewards=logs.rewards.clip(-1, 1) if clip_rewards else logs.rewards,
        terminated=terminated,
        successors=np.where(is_known, logs.next_states, np.arange(len(rows))),
        is_whole=is_known | terminated,
    )


def _observation_rows(logs: "Logs", spec: AgentSpec, values: ndarray) -> ndarray:
    codec = spec.observation_codec
    if codec.is_vector:
        rows = np.require(values, np.float32, ["C", "W"])
    else:
        rows, step = codec.zeros(len(values)), _CELLS_AT_ONCE // codec.size + 1
        for start in range(0, len(rows), step):
            batch = log_values.to_batch(codec.space, values[start : start + step])
            rows[start : start + step] = codec.flatten_batch(batch)
    if not (is_finite := np.isfinite(codec.floats(rows).sum(1))).all():
        logs.refuse(int(is_finite.argmin()), "obs", "it is too large for float32. Give it in other units.")
    return rows


def _action_rows(codec: ActionCodec, actions: ndarray) -> ndarray:
    """As a policy samples them: any Box from -1 to 1, and then the index of each choice."""
    rows, is_box = np.empty(actions.shape, np.float32), log_values.box_columns(codec.space)
    for place, column in enumerate(np.flatnonzero(is_box)):
        box = codec.box
        assert box
        clipped = actions[:, column].clip(box.low[place], box.high[place])
        rows[:, place] = (clipped - box.center[place]) / box.scale[place]
    if codec.choices:
        rows[:, np.count_nonzero(is_box) :] = codec.choices.from_env(actions[:, ~is_box])
    return rows


def is_outside(codec: BoxActions, actions: ndarray, margin: ndarray | float = 0) -> ndarray:
    low, high = (codec.low - margin, codec.high + margin)
    rounding = 1e-5 * np.maximum(np.abs([low, high]), 1)
    return (actions < low - rounding[0]) | (actions > high + rounding[1])


def _misfit(codec: ActionCodec, actions: ndarray) -> tuple[int, str] | None:
    """The first logged action that the env would not take, and why."""
    if actions.dtype == object or actions.shape[1] != codec.width:
        return 0, f"{actions[0].tolist()} is not {codec.width} {'numbers' if codec.width > 1 else 'number'}."
    is_box, is_bad = log_values.box_columns(codec.space), np.zeros(len(actions), bool)
    if isinstance(codec, BoxActions):
        # An unclipped sample may stray. A choice that is mostly far outside is in other units.
        is_far = is_outside(codec, actions, margin=codec.scale)
        is_bad |= (is_far & (is_far.mean(0) > 0.5)).any(1)
    elif codec.box:
        is_bad |= is_outside(codec.box, actions[:, is_box]).any(1)
    if codec.choices:
        is_bad |= ~codec.choices.holds(actions[:, ~is_box])
    at = int(is_bad.argmax())
    return (at, f"{actions[at].tolist()} is outside the space.") if is_bad.any() else None
