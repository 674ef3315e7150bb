"""The last layer, solved by least squares for each number of steps left, and each row's influence on it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from scipy.linalg import eig

from corral.ope.fqe.inputs import Problem
from corral.ope.fqe.network import FEATURES, FeatureNetwork

_MAX_GROWTH = 3.0


class Design(NamedTuple):
    """The design matrices of some rows of the logs."""

    features: ndarray
    """The features of the logged state and action."""
    next_features: ndarray
    """gamma times the target's expected features of the next state."""
    rewards: ndarray
    is_continued: ndarray
    steps_left: ndarray

    @classmethod
    def of(cls, network: FeatureNetwork, problem: Problem, rows: ndarray) -> "Design":
        with torch.no_grad():
            features = network.of_rows(problem, rows).double().numpy()
        is_continued = problem.is_continued[rows]
        next_states = np.where(is_continued, problem.next_states[rows], -1)
        next_features = problem.gamma * network.expected(problem, next_states)
        return cls(features, next_features, problem.rewards[rows], is_continued, problem.steps_left[rows])

    def loss(self, weights: ndarray) -> float:
        """The mean squared TD error, each row with the steps that it really had left."""
        left = np.where(self.is_continued, self.steps_left, 1)
        targets = self.rewards + dots(self.next_features, weights[left - 1])
        return float(np.mean((targets - dots(self.features, weights[left])) ** 2))


class NormalEquations:
    """The sums that least squares needs, gathered over any number of rows."""

    def __init__(self, designs: Iterable[Design]) -> None:
        self.gram, self.continued_gram, self.cross = np.zeros((3, FEATURES, FEATURES))
        self.rewards = np.zeros(FEATURES)
        for rows in designs:
            continued, others = rows.features[rows.is_continued], rows.features[~rows.is_continued]
            gram = continued.T @ continued
            self.continued_gram += gram
            self.gram += gram + others.T @ others
            self.cross += continued.T @ rows.next_features[rows.is_continued]
            self.rewards += rows.features.T @ rows.rewards


class RidgeSolution:
    """w_0 = 0, so nothing is bootstrapped past the horizon, and w_h = reward + backup @ w_{h-1}."""

    def __init__(self, sums: NormalEquations, ridge: float, problem: Problem) -> None:
        # The constant feature has no penalty, so values shrink towards their mean.
        penalty = np.diag([*[ridge] * (FEATURES - 1), 1e-9])
        self._inverse = np.linalg.inv(sums.gram + penalty)
        self._continued_inverse = np.linalg.inv(sums.continued_gram + penalty)
        self._reward = self._inverse @ sums.rewards
        self._backup = self._fitted = self._continued_inverse @ sums.cross
        steps, gamma = problem.steps, problem.gamma
        with np.errstate(over="ignore", invalid="ignore"):
            self.weights = self._unroll(steps)
            """A row for each number of steps left."""
            increment = self.weights[-1] - self.weights[-2]
            first, last = self._reward @ sums.gram @ self._reward, increment @ sums.gram @ increment
        if steps > 1 and not abs(last) <= first * (_MAX_GROWTH * gamma ** (steps - 1)) ** 2:
            self._backup = _damped(self._fitted, gamma, gamma * _MAX_GROWTH ** (1 / steps))
            self.weights = self._unroll(steps)

    def _unroll(self, steps: int) -> ndarray:
        weights = np.zeros((steps + 1, FEATURES))
        for left in range(1, steps + 1):
            weights[left] = self._reward + self._backup @ weights[left - 1]
        return weights

    def influences(self, start: ndarray, designs: Iterable[Design]) -> ndarray:
        """The gradient of `start @ weights[-1]` with respect to each row's weight in the least squares."""
        visits = np.empty((len(self.weights) - 1, FEATURES))  # The target's discounted features at each step.
        visits[0] = start
        for step in range(1, len(visits)):
            visits[step] = visits[step - 1] @ self._backup
        by_reward = self._inverse @ visits.sum(0)
        by_backup = self._continued_inverse @ (visits.T @ self.weights[-2::-1])
        by_taken = by_backup @ self._fitted.T
        parts = []
        for rows in designs:
            features = rows.features
            of_reward = (features @ by_reward) * (rows.rewards - features @ self._reward)
            of_backup = dots(features @ by_backup, rows.next_features) - dots(features @ by_taken, features)
            parts.append(of_reward + rows.is_continued * of_backup)
        return np.concatenate(parts)


def _damped(backup: ndarray, gamma: float, most: float) -> ndarray:
    """A true backup shrinks values by gamma. Off-policy, a fitted one can have modes that grow instead.

    Those beyond `most` are reflected to within gamma, and the other modes stay as they are.
    """
    values, left, right = eig(backup, left=True)
    grows = np.abs(values) > most
    values, left, right = values[grows], left[:, grows].conj().T, right[:, grows]
    changes = values * ((gamma / np.abs(values)) ** 2 - 1)
    return backup + ((right * changes) @ np.linalg.pinv(left @ right) @ left).real


def dots(left: ndarray, right: ndarray) -> ndarray:
    return np.einsum("ij,ij->i", left, right)
