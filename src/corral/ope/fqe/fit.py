"""Training FQE's networks, one for each half of the logs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from numpy import ndarray
from torch import nn

from corral.control.learn.optimizer import FlatAdam
from corral.ope.fqe.inputs import Problem
from corral.ope.fqe.linear import Design, NormalEquations, RidgeSolution, dots
from corral.ope.fqe.network import FEATURES, FeatureNetwork
from corral.ope.intervals import Statistic
from corral.ope.targets.base import chunks
from corral.runtime.hardware import limit_threads

MAX_ROUNDS = 25
_STEADY_ROUNDS, _TOLERANCE = 4, 0.03
_ROUND_ROWS, _HELD_OUT_ROWS, _START_ROWS = 8192, 2048, 512
_UPDATES, _BATCH, _LR = 150, 256, 3e-3
_HEADS = 5
_RIDGES = 10.0 ** np.arange(-4, 9)
# Ridge adds a bias that an interval does not show, so dm caps it. One step cannot diverge, so needs least.
_MAX_DIRECT_RIDGE, _MAX_ONE_STEP_RIDGE = 100.0, 1.0


@dataclass(frozen=True)
class TrainingCurve:
    """One network's training, an entry a round."""

    losses: list[float]
    """The mean squared TD error on rows that it does not train on."""
    values: list[float]
    converged: bool


class FoldFit:
    """A feature network and its last layer, trained on `rows` alone."""

    def __init__(self, problem: Problem, rows: ndarray, all_rows: ndarray, rng: np.random.Generator) -> None:
        self._problem, self._rows, self._all_rows, self._rng = problem, rows, all_rows, rng
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(int(rng.integers(2**62)))
            self.network = FeatureNetwork(problem)
            self._head = nn.Linear(FEATURES, _HEADS)
        self._optimizer = FlatAdam(nn.ModuleList([self.network, self._head]), 1e-8, 10.0)
        starts = np.intersect1d(problem.starts, rows)
        self._starts = rng.permutation(starts if len(starts) else problem.starts)[:_START_ROWS]
        self._lowest, self._highest = problem.bounds(rows)
        self._ridge = list(_RIDGES).index(10)
        self.curve = self._train()

    def _train(self) -> TrainingCurve:
        """Each round solves the last layer, and then trains the features on TD targets from that solution."""
        problem, losses, values = self._problem, [], []
        rows = self._rng.permutation(self._rows)
        cluster_count = max(len(np.unique(problem.clusters[rows])), 1)
        split = min(len(rows) // 5, _HELD_OUT_ROWS)
        held_out, training = rows[: split or None], rows[split:]
        for round_ in range(MAX_ROUNDS):
            chosen = self._rng.permutation(training)[:_ROUND_ROWS]
            design = Design.of(self.network, problem, chosen)
            start = self.network.expected(problem, self._starts)
            validation = Design.of(self.network, problem, held_out)
            loss, weights = self._choose_ridge(NormalEquations([design]), validation)
            losses.append(loss)
            values.append(float(start.mean(0) @ weights[-1]))
            # The start's value has a standard error of about this, so smaller moves cannot matter.
            noise = math.sqrt(loss * len(rows) / cluster_count / len(self._starts))
            tolerance = max(_TOLERANCE * abs(values[-1]), noise)
            converged = len(values) >= _STEADY_ROUNDS and np.ptp(values[-_STEADY_ROUNDS:]) <= tolerance
            if converged or round_ == MAX_ROUNDS - 1:
                break
            self._learn(chosen, design, weights, _LR * (1 - round_ / MAX_ROUNDS) ** 2)
        return TrainingCurve(losses, values, bool(converged))

    def _choose_ridge(self, sums: NormalEquations, held_out: Design) -> tuple[float, ndarray]:
        """Move the ridge penalty while the held-out loss falls. Returns that loss, and the weights."""

        @cache
        def attempt(at: int) -> tuple[float, ndarray]:
            weights = RidgeSolution(sums, _RIDGES[at], self._problem).weights
            return held_out.loss(weights), weights

        for step in (-1, 1):
            while 0 <= (at := self._ridge + step) < len(_RIDGES) and attempt(at)[0] < attempt(self._ridge)[0]:
                self._ridge = at
        return attempt(self._ridge)

    def _learn(self, rows: ndarray, design: Design, weights: ndarray, lr: float) -> None:
        """Train the features, with one head for each of a few horizons so that they serve every horizon."""
        left = np.geomspace(1, self._problem.steps, _HEADS).round().astype(int)
        targets = design.rewards[:, None] + design.next_features @ weights[left - 1].T
        targets = targets.clip(self._lowest[left], self._highest[left])
        is_known = design.is_continued[:, None] | (left == 1)
        counts = np.maximum(is_known.sum(0), 1)
        targets = is_known * (targets - (is_known * targets).sum(0) / counts)
        std = np.sqrt((targets**2).sum(0) / counts)
        scaled = torch.from_numpy(targets / np.where(std > 0, std, 1)).float()
        known = torch.from_numpy(is_known)
        for _ in range(min(_UPDATES, 10 + 8 * len(rows) // _BATCH)):
            batch = self._rng.integers(len(rows), size=min(_BATCH, len(rows)))
            errors = self._head(self.network.of_rows(self._problem, rows[batch])) - scaled[batch]
            self._optimizer.clear_gradients()
            (errors * known[batch]).square().mean().backward()
            self._optimizer.step(lr)

    def _designs(self, rows: ndarray) -> Iterator[Design]:
        return (Design.of(self.network, self._problem, chunk) for chunk in _chunked(rows))

    @cached_property
    def _weights(self) -> ndarray:
        sums = NormalEquations(self._designs(self._rows))
        return RidgeSolution(sums, _RIDGES[self._ridge], self._problem).weights

    def values(self, rows: ndarray) -> ndarray:
        """Q of each row's action and V of its state, [2, rows], with the steps that it has left."""
        problem, parts = self._problem, [np.zeros((2, 0))]
        for chunk in _chunked(rows):
            with torch.no_grad():
                features = self.network.of_rows(problem, chunk).numpy()
            weights = self._weights[problem.steps_left[chunk]]
            expected = self.network.expected(problem, chunk)
            parts.append(np.array([dots(features, weights), dots(expected, weights)]))
        return np.concatenate(parts, axis=1)

    @cached_property
    def _sums_of_all(self) -> NormalEquations:
        return NormalEquations(self._designs(self._all_rows))

    def unsupported_share(self) -> float:
        """The share of the target's actions with a leverage above 1, which no fitted row can have.

        All the logs together say less about such an action, in its state, than one row of it would.
        """
        problem = self._problem
        inverse = np.linalg.inv(self._sums_of_all.gram + np.eye(FEATURES))
        states = self._rng.permutation(self._all_rows)[:_START_ROWS]
        actions, weights = problem.choices.actions[states], problem.choices.weights[states]
        with torch.no_grad():
            features = self.network(*map(torch.from_numpy, (problem.states[states], actions))).numpy()
        leverages = ((features @ inverse) * features).sum(2)
        return float((weights * (leverages > 1)).sum(1).mean())

    @cached_property
    def _direct_ridge(self) -> float:
        most = _MAX_DIRECT_RIDGE if self._problem.steps > 1 else _MAX_ONE_STEP_RIDGE
        return float(min(_RIDGES[self._ridge], most))

    def reward_errors(self, rows: ndarray) -> ndarray:
        """Each row's reward, less what `direct` takes it to be."""
        weights = RidgeSolution(self._sums_of_all, self._direct_ridge, self._problem).weights[1]
        with torch.no_grad():
            parts = [self.network.of_rows(self._problem, chunk).numpy() @ weights for chunk in _chunked(rows)]
        return self._problem.rewards[rows] - np.concatenate([np.zeros(0), *parts])

    def direct(self) -> Statistic:
        """The start's value, with the last layer solved on all rows."""
        problem, starts, rows = self._problem, self._problem.starts, self._all_rows
        sums = [self.network.expected(problem, chunk).sum(0) for chunk in _chunked(starts)]
        start = np.sum(sums, axis=0) / len(starts)
        ridge = self._direct_ridge
        solution = RidgeSolution(self._sums_of_all, ridge, problem)
        weights = solution.weights[-1]
        bias = float(start @ (weights - RidgeSolution(self._sums_of_all, ridge / 3, problem).weights[-1]))
        parts = [self.network.expected(problem, chunk) @ weights for chunk in _chunked(starts)]
        values = np.concatenate(parts)
        count = int(problem.clusters.max()) + 1
        of_starts = np.bincount(problem.clusters[starts], (values - values.mean()) / len(values), count)
        of_fit = np.bincount(problem.clusters[rows], solution.influences(start, self._designs(rows)), count)
        return Statistic(float(values.mean()), of_starts + of_fit, bias**2)


class CrossFit:
    """Cross-fitted: the clusters are dealt into two halves, and a row's Q comes from the other half's fit."""

    features = FEATURES

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self._rows = (problem.steps_left > 0).nonzero()[0]
        self._lowest, self._highest = (float(bound[-1]) for bound in problem.bounds(self._rows))
        self._halves = (rng.permutation(int(problem.clusters.max()) + 1) % 2)[problem.clusters]
        self.is_cross_fitted = bool(self._halves.any())
        halves = (0, 1) if self.is_cross_fitted else (0, 0)  # With one cluster, both fits train on it.
        folds = [self._rows[self._halves[self._rows] == half] for half in halves]
        with limit_threads(1), torch.enable_grad():
            self.fits = [FoldFit(problem, rows, self._rows, rng) for rows in folds]

    def values(self, rows: ndarray) -> tuple[ndarray, ndarray]:
        """Q and V of `rows`, each from the fit that never saw its cluster."""
        values = np.empty((2, len(rows)))
        with limit_threads(1):
            for half, fit in enumerate(self.fits):
                is_unseen = self._halves[rows] != half
                values[:, is_unseen] = fit.values(rows[is_unseen])
        return values[0], values[1]

    def reward_errors(self, rows: ndarray) -> ndarray:
        """dm's error on each row's reward, with features that were not trained on its cluster."""
        errors = np.empty(len(rows))
        with limit_threads(1):
            for half, fit in enumerate(self.fits):
                is_unseen = self._halves[rows] != half
                errors[is_unseen] = fit.reward_errors(rows[is_unseen])
        return errors

    def unsupported_share(self) -> float:
        with limit_threads(1):
            return self.fits[0].unsupported_share()

    def direct(self) -> Statistic:
        """The mean of both fits. Their gap, and their drift in the last rounds, add to the variance."""
        with limit_threads(1):
            first, second = (fit.direct() for fit in self.fits)
        drift = np.mean([np.var(fit.curve.values[-_STEADY_ROUNDS:], ddof=1) for fit in self.fits])
        variance = ((first.value - second.value) ** 2 + first.other_variance + second.other_variance) / 2
        value = min(max((first.value + second.value) / 2, self._lowest), self._highest)
        return Statistic(value, (first.influences + second.influences) / 2, variance + float(drift))


def _chunked(rows: ndarray) -> Iterator[ndarray]:
    return (rows[part] for part in chunks(len(rows)))
