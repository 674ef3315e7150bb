"""The last layer, solved by least squares for each number of steps left, with how each row moves it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from scipy.linalg import eig

from corral.ope.fqe.inputs import Problem
from corral.ope.fqe.network import FEATURES, Features

_MOST_GROWTH = 3.0


class Design(NamedTuple):
    """Some rows of the logs, in features."""

    taken: ndarray
    later: ndarray
    """gamma times the target's expected features of the next state."""
    rewards: ndarray
    is_continued: ndarray
    steps_left: ndarray

    @classmethod
    def of(cls, network: Features, problem: Problem, rows: ndarray) -> "Design":
        with torch.no_grad():
            taken = network.of_rows(problem, rows).double().numpy()
        is_continued = problem.is_continued[rows]
        later = problem.gamma * network.expected(problem, np.where(is_continued, problem.following[rows], -1))
        return cls(taken, later, problem.rewards[rows], is_continued, problem.steps_left[rows])

    def loss(self, weights: ndarray) -> float:
        """The mean squared TD error, each row with the steps that it really had left."""
        left = np.where(self.is_continued, self.steps_left, 1)
        errors = self.rewards + dots(self.later, weights[left - 1]) - dots(self.taken, weights[left])
        return float(np.mean(errors**2))


class Sums:
    """All that least squares needs of any number of rows."""

    def __init__(self, designs: Iterable[Design]) -> None:
        self.gram, self.continued_gram, self.cross = np.zeros((3, FEATURES, FEATURES))
        self.paid = np.zeros(FEATURES)
        for taken, later, rewards, is_continued, _ in designs:
            kept, others = taken[is_continued], taken[~is_continued]
            self.continued_gram += (gram := kept.T @ kept)
            self.gram += gram + others.T @ others
            self.cross += kept.T @ later[is_continued]
            self.paid += taken.T @ rewards


class Solution:
    """w_0 = 0, so nothing is bootstrapped past the horizon, and w_h = reward + backup @ w_{h-1}."""

    def __init__(self, sums: Sums, ridge: float, problem: Problem) -> None:
        # The constant is free, so values shrink towards their mean.
        penalty = np.diag([*[ridge] * (FEATURES - 1), 1e-9])
        self._inverse = np.linalg.inv(sums.gram + penalty)
        self._continued_inverse = np.linalg.inv(sums.continued_gram + penalty)
        self._reward, self._fitted = self._inverse @ sums.paid, self._continued_inverse @ sums.cross
        self._backup, steps, gamma = self._fitted, problem.steps, problem.gamma
        with np.errstate(over="ignore", invalid="ignore"):
            self.weights = self._unroll(steps)
            """A row for each number of steps left."""
            first, last = (
                own @ sums.gram @ own for own in (self._reward, np.diff(self.weights[-2:].T)[:, 0])
            )
        if steps > 1 and not abs(last) <= first * (_MOST_GROWTH * gamma ** (steps - 1)) ** 2:
            self._backup = _damped(self._fitted, gamma, gamma * _MOST_GROWTH ** (1 / steps))
            self.weights = self._unroll(steps)

    def _unroll(self, steps: int) -> ndarray:
        weights = np.zeros((steps + 1, FEATURES))
        for left in range(1, steps + 1):
            weights[left] = self._reward + self._backup @ weights[left - 1]
        return weights

    def influences(self, start: ndarray, designs: Iterable[Design]) -> ndarray:
        """The slope of `start @ weights[-1]` in each row's weight in the least squares."""
        visits = np.empty((len(self.weights) - 1, FEATURES))  # The target's discounted features at each step.
        visits[0] = start
        for step in range(1, len(visits)):
            visits[step] = visits[step - 1] @ self._backup
        by_reward = self._inverse @ visits.sum(0)
        by_backup = self._continued_inverse @ (visits.T @ self.weights[-2::-1])
        by_taken = by_backup @ self._fitted.T
        parts = [
            (taken @ by_reward) * (rewards - taken @ self._reward)
            + is_continued * (dots(taken @ by_backup, later) - dots(taken @ by_taken, taken))
            for taken, later, rewards, is_continued, _ in designs
        ]
        return np.concatenate(parts)


def _damped(backup: ndarray, gamma: float, most: float) -> ndarray:
    """A true backup shrinks values by gamma. Off-policy, a fitted one can have modes that grow instead.

    Those beyond `most` are reflected to within gamma, and the other modes stay as they are.
    """
    values, left, right = eig(backup, left=True)
    is_wild = np.abs(values) > most
    values, left, right = values[is_wild], left[:, is_wild].conj().T, right[:, is_wild]
    changes = values * ((gamma / np.abs(values)) ** 2 - 1)
    return backup + ((right * changes) @ np.linalg.pinv(left @ right) @ left).real


def dots(left: ndarray, right: ndarray) -> ndarray:
    return np.einsum("ij,ij->i", left, right)
