"""What was assumed of the logs, as notes, and what in them looks wrong, as warnings."""

from collections.abc import Iterator, Mapping, Sequence

import polars as pl
from numpy import ndarray

from corral.data.logs.blocks import Block
from corral.data.logs.episodes import Episodes
from corral.data.logs.table import Table
from corral.data.names import MISSING, normalize

_MOST_DISTINCT_SHARE = 0.9
_FEWEST_ROWS_TO_JUDGE = 20


def on_columns(tables: Sequence[Table], followed: Mapping[str, list[str]]) -> Iterator[str]:
    roles = tables[0].roles
    if mappings := [f"{role}={','.join(names)}" for role, names in followed.items() if names != [role]]:
        yield f"Columns as in the run's training: {' '.join(mappings)}."
    if "position" in roles:
        if not roles.keys() & {"episode", "terminated", "truncated"}:
            yield "No episode column says which rows were shown together, so each row stands alone."
    elif "terminated" not in roles and "truncated" not in roles:
        yield (
            "The logs have no ending flags, so each episode is taken to end with its last row."
            if "episode" in roles
            else "The logs have no episode or ending flags, so each row is an episode of one step."
        )
    done = roles.get("terminated", [""])[0]
    if normalize(done) in ("done", "dones") and "truncated" not in roles:
        yield f"'{done}' does not tell a time limit from an ending, and is taken as an ending."
    if negated := [name[1:] for name, cells in tables[0].columns.items() if cells.is_negated]:
        yield f"Negated: {', '.join(negated)}."
    if unused := list(dict.fromkeys(name for table in tables for name in table.unused)):
        more = f" and {len(unused) - 8} more" if len(unused) > 8 else ""
        yield f"Columns with no role: {', '.join(unused[:8])}{more}."


def on_order(reordered: Mapping[str, list[str]], roles: Mapping[str, list[str]]) -> Iterator[str]:
    for role, in_table in reordered.items():
        used = roles.get(role, [])
        places = iter(in_table)
        other = [next(places, name) if name in in_table else name for name in used]
        yield (
            f"A pattern sorts its columns, so {role} is {','.join(used)}, which is not the table's order. "
            f"Give the list that the policy expects: that one, or --column {role}={','.join(other)}."
        )


def on_numbers_in_text(tables: Sequence[Table]) -> Iterator[str]:
    for name in tables[0].roles["obs"]:
        cells = tables[0].columns[name]
        if cells.values.dtype == pl.String and not cells.is_typed:
            padded = cells.values.head(1000).str.extract(r"^(0\d+)$").drop_nulls()
            if len(padded) and not cells.values.cast(pl.Float64, strict=False).null_count():
                yield f"'{name}' is read as numbers, {padded[0]} too. Parquet or JSON would keep it as text."


def on_gaps(states: Block) -> Iterator[str]:
    is_missing = states.values != states.values
    if states.values.dtype == object:
        is_missing |= states.values == MISSING
    counts = [
        f"{name} in {count:,}" for name, count in zip(states.names, is_missing.sum(0), strict=True) if count
    ]
    if counts:
        yield f"Observations lack values: {', '.join(counts[:8])}{', ...' * (len(counts) > 8)}."


def on_states(states: Block, episodes: Episodes) -> Iterator[str]:
    steps = int(episodes.lengths.sum())
    if (breaks := len(states.values) - steps - len(episodes)) > 0:
        yield (
            f"In {breaks:,} rows, next_obs is not the obs of the episode's next row. "
            "Rows may be missing or out of order: give episode and t."
        )
    if states.values.dtype != object or steps < _FEWEST_ROWS_TO_JUDGE:
        return
    for name, column in zip(states.names, states.values[:steps].T, strict=True):
        if isinstance(column[0], str) and len(set(column)) > _MOST_DISTINCT_SHARE * steps:
            yield (
                f"'{name}' is text, such as '{column[0][:40]}', and nearly every value is distinct, so as "
                "names they say nothing. Write numbers as in [0.5, 2], or leave an id out of obs."
            )


def on_actions(actions: ndarray) -> Iterator[str]:
    if actions.dtype != object:
        return
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(map(str, actions.flat)):
        if (other := spellings.setdefault(name.strip().lower(), name)) != name:
            yield f"'{other}' and '{name}' count as two actions. If they are one, spell it one way."
            return
