"""Splitting rows into batches that fit a budget."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Protocol, TypeVar

from corral.language.data.prompts import Tokens


class HasPrompt(Protocol):
    @property
    def prompt(self) -> Tokens: ...


Item = TypeVar("Item", bound=HasPrompt)


def in_batches(rows: Sequence[Item], fits: Callable[[list[Item]], bool]) -> Iterator[list[Item]]:
    """Batches that fit, or hold one row. A prompt's rows stay together if they can, to read it once."""
    batch: list[Item] = []
    for _, members in groupby(rows, lambda row: row.prompt):
        group = list(members)
        parts = [group] if fits(group) else [[row] for row in group]
        for part in parts:
            if batch and not fits(batch + part):
                yield batch
                batch = []
            batch += part
    if batch:
        yield batch
