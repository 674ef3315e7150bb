"""Distributions over actions. An action is a row of floats: [batch, width].

Sampling takes its noise as an argument, so that both engines draw the same actions from one seed.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Categorical:
    """Independent choices among `sizes[i]` options each. Logits and masks are [batch, sum(sizes)]."""

    def __init__(self, logits: Tensor, sizes: Sequence[int], masks: Tensor | None = None) -> None:
        self._sizes = sizes
        legal_logits = logits if masks is None else logits.masked_fill(~masks, -math.inf)
        self.log_probs = self._by_choice(legal_logits).log_softmax(-1)

    def sample(self, gumbel_noise: Tensor) -> Tensor:
        """The Gumbel-max trick, with noise shaped like the logits."""
        return (self.log_probs + self._by_choice(gumbel_noise)).argmax(-1).float()

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1).float()

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_probs.gather(-1, actions.long().unsqueeze(-1)).sum((-2, -1))

    def entropy(self) -> Tensor:
        finite = self.log_probs.nan_to_num(nan=math.nan, neginf=0.0)  # 0 log 0 is 0.
        return -(self.log_probs.exp() * finite).sum((-2, -1))

    def _by_choice(self, flat: Tensor) -> Tensor:
        """[batch, sum(sizes)] to [batch, choices, max(sizes)], padded with impossible options."""
        widest = max(self._sizes)
        if min(self._sizes) == widest:
            return flat.unflatten(-1, (-1, widest))
        parts = flat.split(list(self._sizes), -1)
        return torch.stack([pad(part, (0, widest - part.shape[-1]), value=-math.inf) for part in parts], -2)


class Gaussian:
    """Independent normals. The mean is [batch, width], and `log_std` broadcasts to it."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean
        self.log_std = log_std

    def sample(self, normal_noise: Tensor) -> Tensor:
        return self.mean + self.log_std.exp() * normal_noise

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, actions: Tensor) -> Tensor:
        return self._log_densities(actions).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + HALF_LOG_TAU + 0.5).expand_as(self.mean).sum(-1)

    def clipped_log_prob(self, actions: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """The log-probability of `clip(sample, low, high)`: a density inside, a tail's mass at a bound."""
        scores = self._scores(actions)
        terms = torch.where(actions == low, torch.special.log_ndtr(scores), self._log_densities(actions))
        terms = torch.where(actions == high, torch.special.log_ndtr(-scores), terms)
        terms = terms.masked_fill(low == high, 0.0)
        return terms.masked_fill((actions < low) | (actions > high), -math.inf).sum(-1)

    def _scores(self, actions: Tensor) -> Tensor:
        return (actions - self.mean) / self.log_std.exp()

    def _log_densities(self, actions: Tensor) -> Tensor:
        return -0.5 * self._scores(actions).square() - (self.log_std + HALF_LOG_TAU)


Distribution = Categorical | Gaussian
