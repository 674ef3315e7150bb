"""Tables as one set of episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import polars as pl
from numpy import ndarray

from corral.core.errors import InputError
from corral.data.logs import cells
from corral.data.logs.cells import Block
from corral.data.logs.episodes import Episodes, Marks, arrange
from corral.data.logs.roles import Columns, Roles, plain, target_role
from corral.data.logs.tables import Table, read_tables

MAX_REWARD = 1e30
_ROUNDING = 1e-6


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
    following: ndarray
    """The state that each row led to, or -1 where that is not known."""
    target_columns: dict[str, ndarray]
    roles: dict[str, list[str]]
    refuse: Callable[[int, str, str], NoReturn]
    """Takes one of the states or rows, a role and a problem."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def has_choices(self) -> bool:
        """Whether the actions are names or whole numbers, as far as the logs show."""
        return self.actions is None or self.actions.dtype == object or bool((self.actions % 1 == 0).all())


def read_logs(
    source: Any,
    columns: Columns,
    target_columns: Sequence[str] = (),
    *,
    with_states: bool = True,
    policy_batch: str | None = None,
) -> Logs:
    tables = list(read_tables(source, Roles(columns, target_columns), policy_batch))
    if not (filled := [table for table in tables if len(table.frame)]):
        raise InputError(f"{tables[0].source if tables else 'The list of logs'} has no rows.")
    rows = _Rows(filled)
    notes: list[str] = []
    order, episodes = arrange(rows.marks(notes), rows.refuse, notes)
    rewards = rows.read("reward", cells.numbers)
    assert rewards is not None
    rows.refuse_where(np.abs(rewards) > MAX_REWARD, "reward", f"is past the limit of {MAX_REWARD:g}.")
    log_probs, actions = rows.log_probs(), rows.block("action", may_mix=True)
    states, masks, following, origins = _states(rows, order, episodes, with_states)
    logs = Logs(
        episodes,
        rewards[order],
        None if log_probs is None else log_probs[order],
        actions.values[order] if actions else None,
        states,
        masks,
        following,
        {name: rows.probabilities(target_role(name))[order] for name in target_columns},
        rows.roles,
        lambda at, role, problem: rows.refuse(
            origins[at], role if at < len(order) else f"next_{role}", problem
        ),
        notes,
    )
    _describe(logs, filled)
    return logs


class _Rows:
    """The rows of all tables, in the files' order."""

    def __init__(self, tables: list[Table]) -> None:
        self._tables, self.roles = tables, tables[0].roles
        self._edges = np.cumsum([0, *(len(table.frame) for table in tables)])
        for table in tables:
            for role in table.roles.keys() ^ self.roles.keys():
                has, lacks = (table, tables[0]) if role in table.roles else (tables[0], table)
                raise InputError(f"{lacks.source} has no column '{has.roles[role][0]}', as {has.source} has.")

    def refuse(self, row: int, role: str, problem: str) -> NoReturn:
        at = int(np.searchsorted(self._edges, row, side="right")) - 1
        table = self._tables[at]
        table.refuse(row - self._edges[at], "', '".join(table.roles.get(role, [role])[:3]), problem)

    def refuse_where(self, is_bad: ndarray, role: str, problem: str) -> None:
        for table, own in zip(self._tables, np.split(is_bad, self._edges[1:-1]), strict=True):
            cells.refuse_first(table, table.roles[role][0], own, problem)

    def read(self, role: str, parse: Callable[[Table, str], ndarray]) -> ndarray | None:
        if role not in self.roles:
            return None
        return np.concatenate([parse(table, table.roles[role][0]) for table in self._tables])

    def block(self, role: str, *, may_mix: bool = False) -> Block | None:
        if role not in self.roles:
            return None
        blocks = [cells.block(table, table.roles[role], may_mix=may_mix) for table in self._tables]
        blocks, first = [own.ordered_like(blocks[0]) for own in blocks], set(blocks[0].names)
        for start, own in zip(self._edges, blocks, strict=False):
            if first & set(own.names) and (odd := sorted(first ^ set(own.names))):
                self.refuse(start, role, f"'{odd[0]}' is in only one of this and {self._tables[0].source}.")
            if _kinds(own) != _kinds(blocks[0]):
                self.refuse(start, role, f"its length or type is not that in {self._tables[0].source}.")
        return blocks[0]._replace(values=np.concatenate([own.values for own in blocks]))

    def masks(self, role: str) -> ndarray | None:
        if not (block := self.block(role)):
            return None
        self.refuse_where(
            ((block.values != 0) & (block.values != 1)).any(1), role, "must be a list of true and false."
        )
        return block.values.astype(bool)

    def probabilities(self, role: str) -> ndarray:
        values = self.read(role, cells.numbers)
        assert values is not None
        self.refuse_where(values < 0, role, "is below 0, and so no probability.")
        return values

    def log_probs(self) -> ndarray | None:
        logarithms = self.read("action_logp", cells.numbers)
        if "action_prob" not in self.roles:
            return logarithms
        values = self.probabilities("action_prob")
        expected = values if logarithms is None else np.exp(np.minimum(logarithms, 700))
        is_zero = (values == 0) & (logarithms is None or expected > 1e-9)
        self.refuse_where(is_zero, "action_prob", "cannot be the probability of an action that was taken.")
        problem = "is not what action_logp says. Choose one, as in --column action_prob=NAME."
        self.refuse_where(~np.isclose(values, expected, rtol=1e-2, atol=1e-4), "action_prob", problem)
        return np.log(values) if logarithms is None else logarithms

    def marks(self, notes: list[str]) -> Marks:
        episode, agent, cluster = map(self._codes, ("episode", "agent", "cluster"))
        if episode is not None and agent is not None and agent.any():
            notes.append("Each agent's steps are an episode of their own. To join them, give --column agent=")
            # Agents of one episode are not independent.
            episode, cluster = episode * (agent.max() + 1) + agent, episode if cluster is None else cluster
        files = np.repeat(np.arange(len(self._tables)), np.diff(self._edges))
        flags = (self.read(role, cells.flags) for role in ("terminated", "truncated"))
        return Marks(files, episode, self.read("t", _times), next(flags), next(flags), cluster)

    def _codes(self, role: str) -> ndarray | None:
        """Each name's rank, so that neither the order of rows nor the kind of file matters."""
        if role not in self.roles:
            return None
        parts = [cells.labels(table, table.roles[role][0]) for table in self._tables]
        names = pl.concat(
            parts if len({part.dtype for part in parts}) == 1 else [p.cast(pl.String) for p in parts]
        )
        if names.dtype == pl.String and not (whole := names.cast(pl.Int64, strict=False)).null_count():
            names = whole
        return names.rank("dense").to_numpy().astype(np.int64) - 1


def _kinds(block: Block) -> list[bool]:
    return [isinstance(value, str) for value in block.values[0]]


def _times(table: Table, column: str) -> ndarray:
    times = cells.labels(table, column)
    if times.dtype == pl.String and times.str.contains(r"^\d{4}-\d\d-\d\d").all():
        try:
            times = times.str.to_datetime(time_zone="UTC")
        except pl.exceptions.PolarsError:
            table.refuse(0, column, "write every time in one form, as in 2024-01-31T09:30:00.")
    if times.dtype.is_temporal() or times.dtype.is_integer():
        return times.to_physical().cast(pl.Int64, wrap_numerical=True).to_numpy()
    return cells.numbers(table, column)


def _states(
    rows: _Rows, order: ndarray, episodes: Episodes, is_wanted: bool
) -> tuple[Block | None, ndarray, ndarray, ndarray]:
    """As `Logs` holds them, and the row in the files that each comes from."""
    following = np.arange(1, len(order) + 1)
    following[episodes.lasts] = -1
    now, masks = (rows.block("obs"), rows.masks("action_mask")) if is_wanted else (None, None)
    masks = np.ones((len(order), 0), bool) if masks is None else masks[order]
    if not now or not (then := rows.block("next_obs")):
        return now and now._replace(values=now.values[order]), masks, following, order
    if _kinds(then := then.ordered_like(now)) != _kinds(now):
        rows.refuse(
            0, "next_obs", f"it must have the length and types of obs, with {len(now.names)} entries."
        )
    values, next_values, next_masks = now.values[order], then.values[order], rows.masks("next_action_mask")
    differs = (
        next_values != values[following]
        if values.dtype == object
        else ~_is_close(next_values, values[following])
    )
    extra = ((following < 0) | differs.any(1)).nonzero()[0]
    following[extra] = len(order) + np.arange(len(extra))
    if next_masks is not None and next_masks.shape != masks.shape:
        rows.refuse(0, "next_action_mask", "it must have the length of action_mask.")
    last_masks = np.ones_like(masks[extra]) if next_masks is None else next_masks[order[extra]]
    last_masks |= ~last_masks.any(1, keepdims=True)  # A final state may allow nothing.
    states = now._replace(values=np.concatenate([values, next_values[extra]]))
    return states, np.concatenate([masks, last_masks]), following, np.append(order, order[extra])


def _is_close(left: ndarray, right: ndarray) -> ndarray:
    return np.isclose(left, right, rtol=1e-4, atol=_ROUNDING)


def _describe(logs: Logs, tables: list[Table]) -> None:
    """Say what was assumed of the logs, and what in them looks wrong."""
    has_flags = bool({"terminated", "truncated"} & logs.roles.keys())
    if not has_flags:
        logs.notes.append(
            "The logs have no ending flags, so each episode is taken to end with its last row."
            if "episode" in logs.roles
            else "The logs have no episode or ending flags, so each row is an episode of one step."
        )
    if (
        plain(done := logs.roles.get("terminated", [""])[0]) in ("done", "dones")
        and "truncated" not in logs.roles
    ):
        logs.notes.append(f"'{done}' does not tell a time limit from an ending, and is taken as an ending.")
    if unused := list(dict.fromkeys(name for table in tables for name in table.unused)):
        more = f" and {len(unused) - 8} more" if len(unused) > 8 else ""
        logs.notes.append(f"Columns with no role: {', '.join(unused[:8])}{more}.")
    if logs.states and (breaks := len(logs.states.values) - len(logs.rewards) - len(logs.episodes)) > 0:
        logs.warnings.append(
            f"In {breaks:,} rows, next_obs is not the obs of the episode's next row. "
            "Rows may be missing or out of order: give episode and t."
        )
    if logs.actions is not None and logs.actions.dtype == object:
        spellings: dict[str, str] = {}
        for name in dict.fromkeys(map(str, logs.actions.flat)):
            if (other := spellings.setdefault(name.lower(), name)) != name:
                logs.warnings.append(
                    f"'{other}' and '{name}' count as two actions. If they are one, spell it one way."
                )
                break
