"""Tables as one set of episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import polars as pl
from numpy import ndarray

from corral.core.errors import InputError
from corral.data.logs import cells, frames, remarks
from corral.data.logs.blocks import Block, read_block
from corral.data.logs.episodes import EpisodeColumns, Episodes, Refuse, arrange
from corral.data.logs.roles import FRAME, ColumnRoles, Columns, Wanted, chosen_role, target_role
from corral.data.logs.sources import read_tables
from corral.data.logs.table import Table
from corral.data.logs.times import read_times

MAX_REWARD = 1e30
_CELLS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Logs:
    """Arrays have a row a step, episode after episode."""

    episodes: Episodes
    rewards: ndarray
    log_probs: ndarray | None
    """Of each action, under the policy that logged it."""
    actions: ndarray | None
    """[rows, width] of numbers or names."""
    states: Block | None
    """Each row's observation, and then the next observations that are not also the following row's."""
    masks: ndarray
    """For each of the states, [states, actions], or [states, 0]."""
    next_states: ndarray
    """The state that each row led to, or -1 where that is not known."""
    target_columns: dict[str, ndarray]
    roles: dict[str, list[str]]
    refuse: Refuse
    """Takes one of the states or rows, a role and a problem."""
    notes: list[str]
    warnings: list[str] = field(default_factory=list)
    action_columns: dict[str, ndarray] = field(default_factory=dict)
    """By name, the actions that a target would have chosen, like `actions`."""
    positions: ndarray | None = None
    """Of each row in its ranking, from 0."""
    frame: frames.Frame | None = None
    beside_obs: Sequence[str] = ()
    """If obs is only what the targets read, the columns without a role."""

    @property
    def has_discrete_actions(self) -> bool:
        """Whether the actions are names or whole numbers, as far as the logs show."""
        return self.actions is None or self.actions.dtype == object or bool((self.actions % 1 == 0).all())

    def has_recurring_actions(self) -> bool:
        """Fractional actions are choices if they recur, as prices do and continuous actions do not."""
        assert self.actions is not None
        if self.actions.shape[1] > 1 or (self.log_probs is not None and self.log_probs.max() > 1e-6):
            return False
        counts = np.unique(self.actions.astype(np.float32), return_counts=True)[1]
        return bool(counts.max() > 1 and np.count_nonzero(counts == 1) <= max(len(self.actions) / 20, 3))

    def action_names(self) -> tuple[list[Any], ndarray]:
        """The distinct actions of one column, sorted, and each row's place among them."""
        assert self.actions is not None
        if self.has_discrete_actions:
            seen, codes = np.unique(self.actions[:, 0], return_inverse=True)
            return seen.tolist() if seen.dtype == object else list(map(int, seen)), codes
        seen, codes = np.unique(self.actions[:, 0].astype(np.float32), return_inverse=True)
        return [float(str(price)) for price in seen], codes

    def take(self, is_kept: ndarray) -> "Logs":
        """Only the episodes that `is_kept` marks."""
        rows = self.episodes.by_row(is_kept).nonzero()[0]
        following = self.next_states[rows]
        states = np.append(rows, following[following >= len(self.rewards)])
        places = np.full(len(self.masks) + 1, -1)  # The last stays -1, for an unknown state.
        places[states] = np.arange(len(states))

        def own(column: ndarray | None) -> ndarray | None:
            return None if column is None else column[rows]

        return replace(
            self,
            episodes=self.episodes.take(is_kept),
            rewards=self.rewards[rows],
            log_probs=own(self.log_probs),
            actions=own(self.actions),
            states=self.states and self.states.take(states),
            masks=self.masks[states],
            next_states=places[following],
            target_columns={name: column[rows] for name, column in self.target_columns.items()},
            action_columns={name: column[rows] for name, column in self.action_columns.items()},
            positions=own(self.positions),
            frame=self.frame and self.frame._replace(order=self.frame.order[rows]),
            refuse=partial(_refuse_among, self.refuse, states),
        )


def _refuse_among(refuse: Refuse, states: ndarray, at: int, role: str, problem: str) -> NoReturn:
    refuse(states[at], role, problem)


def read_logs(
    source: Any, columns: Columns, wanted: Wanted | None = None, policy_batch: str | None = None
) -> Logs:
    wanted = wanted or Wanted()
    roles = ColumnRoles(columns, wanted)
    tables = list(read_tables(source, roles, policy_batch))
    if not (filled := [table for table in tables if len(table.rows)]):
        raise InputError(f"{tables[0].source if tables else 'The list of logs'} has no rows.")
    rows = _JoinedTables(filled)
    notes: list[str] = []
    warnings = [warning for table in tables for warning in table.warnings]
    order, episodes = arrange(rows.episode_columns(notes), rows.refuse, notes, warnings)
    rewards = rows.rewards() if "reward" in rows.roles else np.zeros(len(order))
    log_probs = rows.log_probs()
    actions = rows.block("action")
    states, masks, next_states, origins = _states(rows, order, episodes, wanted)
    chosen = {name: rows.block(chosen_role(name)) for name in wanted.action_columns}
    targets = {name: rows.probabilities(target_role(name))[order] for name in wanted.target_columns}
    # Without their cells, so that the logs do not keep a second copy of every column.
    places, steps = _JoinedTables([table._replace(columns={}) for table in filled]), len(order)

    def refuse(at: int, role: str, problem: str) -> NoReturn:
        places.refuse(origins[at], role if at < steps else f"next_{role}", problem)

    notes += remarks.on_columns(filled, roles.followed)
    if wanted.states and wanted.in_order:
        warnings += remarks.on_order(roles.reordered, rows.roles)
    if states:
        notes += remarks.on_numbers_in_text(filled)
        notes += remarks.on_gaps(states) if wanted.gaps else []
        warnings += remarks.on_states(states, episodes)
    if actions:
        warnings += remarks.on_actions(actions.values)
    return Logs(
        episodes=episodes,
        rewards=rewards[order],
        log_probs=None if log_probs is None else log_probs[order],
        actions=actions.values[order] if actions else None,
        states=states,
        masks=masks,
        next_states=next_states,
        target_columns=targets,
        roles=rows.roles,
        refuse=refuse,
        notes=notes,
        warnings=warnings,
        action_columns={name: block.values[order] for name, block in chosen.items() if block},
        positions=rows.positions()[order] if "position" in rows.roles else None,
        frame=frames.Frame.of(source, filled, order) if FRAME in rows.roles else None,
        beside_obs=roles.beside_obs,
    )


class _JoinedTables:
    """The rows of all tables, in the files' order."""

    def __init__(self, tables: list[Table]) -> None:
        self._tables, self.roles = tables, tables[0].roles
        self._edges = np.cumsum([0, *(len(table.rows) for table in tables)])
        for table in tables:
            if odd := table.roles.keys() ^ self.roles.keys():
                role = odd.pop()
                has, lacks = (table, tables[0]) if role in table.roles else (tables[0], table)
                raise InputError(f"{lacks.source} has no column '{has.roles[role][0]}', as {has.source} has.")

    def refuse(self, row: int, role: str, problem: str) -> NoReturn:
        at = int(np.searchsorted(self._edges, row, side="right")) - 1
        table = self._tables[at]
        table.refuse(row - self._edges[at], "', '".join(table.roles.get(role, [role])[:3]), problem)

    def refuse_where(self, is_bad: ndarray, role: str, problem: str) -> None:
        for table, part in zip(self._tables, np.split(is_bad, self._edges[1:-1]), strict=True):
            table.refuse_first(table.roles[role][0], part, problem)

    def read(self, role: str, parse: Callable[[Table, str], ndarray] = cells.numbers) -> ndarray:
        return np.concatenate([parse(table, table.roles[role][0]) for table in self._tables])

    def block(self, role: str, *more: str) -> Block | None:
        present = [name for name in (role, *more) if name in self.roles]
        return read_block(self._tables, present) if role in self.roles else None

    def observations(self, with_gaps: bool) -> Block | None:
        """With next_obs below obs."""
        if with_gaps and "obs" in self.roles:
            return frames.block_with_gaps(self._tables)
        return self.block("obs", "next_obs")

    def rewards(self) -> ndarray:
        values = self.read("reward")
        self.refuse_where(np.abs(values) > MAX_REWARD, "reward", f"is past the limit of {MAX_REWARD:g}.")
        return values

    def positions(self) -> ndarray:
        values = self.read("position")
        is_bad = (values % 1 != 0) | (values < 0) | (values > 1e6)
        self.refuse_where(is_bad, "position", "is no place in a ranking. Count them from 0 or 1.")
        return (values - min(values.min(), 1)).astype(np.int64)

    def masks(self, role: str) -> ndarray | None:
        if not (block := self.block(role)):
            return None
        is_bad = ((block.values != 0) & (block.values != 1)).any(1)
        self.refuse_where(is_bad, role, "must be a list of true and false.")
        return block.values.astype(bool)

    def probabilities(self, role: str) -> ndarray:
        values = self.read(role)
        self.refuse_where(values < 0, role, "is below 0, and so no probability.")
        return values

    def log_probs(self) -> ndarray | None:
        logarithms = self.read("action_logp") if "action_logp" in self.roles else None
        if "action_prob" not in self.roles:
            return logarithms
        values = self.probabilities("action_prob")
        expected = values if logarithms is None else np.exp(np.minimum(logarithms, 700))
        is_zero = (values == 0) & (logarithms is None or expected > 1e-9)
        self.refuse_where(is_zero, "action_prob", "cannot be the probability of an action that was taken.")
        problem = "is not what action_logp says. Choose one, as in --column action_prob=NAME."
        self.refuse_where(~np.isclose(values, expected, rtol=1e-2, atol=1e-4), "action_prob", problem)
        return np.log(values) if logarithms is None else logarithms

    def episode_columns(self, notes: list[str]) -> EpisodeColumns:
        episode, agent, cluster = map(self._codes, ("episode", "agent", "cluster"))
        if episode is not None and agent is not None and agent.any():
            notes.append("Each agent's steps are an episode of their own. To join them, give --column agent=")
            # Agents of one episode are not independent.
            cluster = episode if cluster is None else cluster
            episode = episode * (agent.max() + 1) + agent
        files = np.repeat(np.arange(len(self._tables)), np.diff(self._edges))
        t = read_times(self._tables) if "t" in self.roles else None
        terminated = self.read("terminated", cells.flags) if "terminated" in self.roles else None
        truncated = self.read("truncated", cells.flags) if "truncated" in self.roles else None
        return EpisodeColumns(files, episode, t, terminated, truncated, cluster)

    def _codes(self, role: str) -> ndarray | None:
        """Each name's rank, so that neither the order of rows nor the kind of file matters."""
        if role not in self.roles:
            return None
        parts = [cells.labels(table, table.roles[role][0]) for table in self._tables]
        if len({part.dtype for part in parts}) == 1 and parts[0].dtype != pl.String:
            return pl.concat(parts).rank("dense").to_numpy().astype(np.int64) - 1
        # 7 is also "7", 7.0 and "07", unless one file tells such names apart.
        texts = [part.cast(pl.String) for part in parts]
        wholes = [text.str.strip_suffix(".0").cast(pl.Int64, strict=False) for text in texts]
        pairs = zip(texts, wholes, strict=True)
        are_whole = all(
            not whole.null_count() and whole.n_unique() == text.n_unique() for text, whole in pairs
        )
        return pl.concat(wholes if are_whole else texts).rank("dense").to_numpy().astype(np.int64) - 1


def _states(
    rows: _JoinedTables, order: ndarray, episodes: Episodes, wanted: Wanted
) -> tuple[Block | None, ndarray, ndarray, ndarray]:
    """The states, masks and next states as `Logs` holds them, and each state's row in the files."""
    next_states = np.arange(1, len(order) + 1)
    next_states[episodes.lasts] = -1
    obs, masks = (
        (rows.observations(wanted.gaps), rows.masks("action_mask")) if wanted.states else (None, None)
    )
    masks = np.ones((len(order), 0), bool) if masks is None else masks[order]
    if not obs or "next_obs" not in rows.roles:
        return obs and obs.take(order), masks, next_states, order
    next_rows = len(order) + order  # In the block, next_obs lies below obs.
    next_masks = rows.masks("next_action_mask")
    extra = ((next_states < 0) | ~_are_same(obs.values, next_rows, order[next_states])).nonzero()[0]
    next_states[extra] = len(order) + np.arange(len(extra))
    if next_masks is not None and next_masks.shape != masks.shape:
        rows.refuse(0, "next_action_mask", "it must have the length of action_mask.")
    last_masks = np.ones_like(masks[extra]) if next_masks is None else next_masks[order[extra]]
    last_masks |= ~last_masks.any(1, keepdims=True)  # A final state may allow nothing.
    states = obs.take(np.append(order, next_rows[extra]))
    return states, np.concatenate([masks, last_masks]), next_states, np.append(order, order[extra])


def _are_same(values: ndarray, rows: ndarray, others: ndarray) -> ndarray:
    """A few rows at a time, since comparing takes several times their memory."""
    parts, step = [], max(_CELLS_AT_ONCE // values.shape[1], 1)
    for start in range(0, len(rows), step):
        left, right = values[rows[start : start + step]], values[others[start : start + step]]
        if values.dtype == object:
            is_same = (left == right) | ((left != left) & (right != right))
        else:
            is_same = np.isclose(left, right, rtol=1e-4, atol=1e-6, equal_nan=True)
        parts.append(is_same.all(1))
    return np.concatenate(parts)
