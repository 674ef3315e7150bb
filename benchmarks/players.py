"""Fixed opponents for PettingZoo's board games, as in eval.opponents=benchmarks/players.py:perfect."""

from functools import cache

import numpy as np
from numpy import ndarray

_LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))


def perfect(observation: dict, mask: ndarray, rng: np.random.Generator) -> int:
    """Tic-tac-toe by minimax, with ties broken at random."""
    own, other = (frozenset(np.flatnonzero(observation["observation"][..., side])) for side in range(2))
    moves = np.flatnonzero(mask)
    values = np.array([-_value(other, own | {move}) for move in moves])
    return int(rng.choice(moves[values == values.max()]))


@cache
def _value(own: frozenset[int], other: frozenset[int]) -> int:
    """For the player who is to move."""
    if any(other.issuperset(line) for line in _LINES):
        return -1
    return max((-_value(other, own | {move}) for move in set(range(9)) - own - other), default=0)


def tactical(observation: dict, mask: ndarray, rng: np.random.Generator) -> int:
    """Connect Four: take a win, or else block one, or else move at random."""
    board, moves = observation["observation"], np.flatnonzero(mask)
    rows = 5 - board.sum(axis=(0, 2))  # Where a piece would land, counted from the top.
    for side in range(2):
        if urgent := [move for move in moves if _makes_four(board[..., side], rows[move], move)]:
            return int(rng.choice(urgent))
    return int(rng.choice(moves))


def _makes_four(pieces: ndarray, row: int, column: int) -> bool:
    for down, right in (0, 1), (1, 0), (1, 1), (1, -1):
        length = 1
        for sign in 1, -1:
            y, x = row + sign * down, column + sign * right
            while 0 <= y < 6 and 0 <= x < 7 and pieces[y, x]:
                length, y, x = length + 1, y + sign * down, x + sign * right
        if length >= 4:
            return True
    return False
