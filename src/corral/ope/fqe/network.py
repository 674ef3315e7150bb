"""The features of a state and an action, in which Q is linear."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from corral.ope.fqe.inputs import Problem
from corral.ope.targets.base import chunks

WIDTH = 96
FEATURES = 2 * WIDTH + 1
_PAIRS_AT_ONCE = 4096


class FeatureNetwork(nn.Module):
    """An MLP whose features are the outputs of both hidden layers, and a constant."""

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        inputs, width = problem.states.shape[1], problem.actions.shape[1]
        self._first_options = torch.tensor((0, *problem.sizes[:-1])).cumsum(0) if problem.sizes else None
        mean_square = max(float(np.square(problem.states[:4096]).sum(1).mean()), 1.0)
        self.by_state = nn.Parameter(torch.randn(inputs, WIDTH) / mean_square**0.5)
        self.by_action = nn.Parameter(torch.randn(sum(problem.sizes) or width, WIDTH) / (2 * width) ** 0.5)
        self.bias = nn.Parameter(torch.randn(WIDTH) / 2)
        self.second = nn.Linear(WIDTH, WIDTH)
        nn.init.orthogonal_(self.second.weight, 1.4)

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        """[batch, candidates, features] from [batch, inputs] and [batch, candidates, width]."""
        if self._first_options is None:
            acted = actions @ self.by_action
        else:
            acted = nn.functional.embedding(actions + self._first_options, self.by_action).sum(2)
        first = (acted + torch.addmm(self.bias, states, self.by_state)[:, None]).tanh()
        return torch.cat([first, self.second(first).tanh(), torch.ones_like(first[..., :1])], 2)

    def of_rows(self, problem: Problem, rows: ndarray) -> Tensor:
        """The features of each row's state and logged action."""
        states = torch.from_numpy(problem.states[rows])
        actions = torch.from_numpy(problem.actions[rows, None])
        return self(states, actions)[:, 0]

    @torch.no_grad()
    def expected(self, problem: Problem, states: ndarray) -> ndarray:
        """The mean over the target's actions in each state, and zeros for a state of -1."""
        actions, weights = problem.choices
        means = np.zeros((len(states), FEATURES))
        real = (states >= 0).nonzero()[0]
        for part in chunks(len(real), _PAIRS_AT_ONCE // weights.shape[1]):
            chunk = states[real[part]]
            features = self(torch.from_numpy(problem.states[chunk]), torch.from_numpy(actions[chunk]))
            shares = torch.from_numpy(weights[chunk, None])
            mean = (shares @ features)[:, 0].double().numpy()
            means[real[part]] = mean / mean[:, -1:]  # Rounding would otherwise grow over many steps.
        return means
