"""Distributions over actions. An action is a row of floats: [batch, width].

Sampling takes its noise as an argument, so that both engines draw the same actions from one seed.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad, softplus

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

    def one_hot(self, actions: Tensor) -> Tensor:
        """[batch, choices] as [batch, sum(sizes)]."""
        return self._flat(torch.zeros_like(self.log_probs).scatter_(-1, actions.long().unsqueeze(-1), 1.0))

    def relaxed_sample(self, gumbel_noise: Tensor, temperature: float) -> Tensor:
        """A one-hot sample, with the gradient of its Gumbel-softmax (Jang et al. 2017, straight-through)."""
        if not self.log_probs.requires_grad:
            return self.one_hot(self.sample(gumbel_noise))
        soft = ((self.log_probs + self._by_choice(gumbel_noise)) / temperature).softmax(-1)
        return self.one_hot(soft.argmax(-1)) + self._flat(soft - soft.detach())

    def _flat(self, by_choice: Tensor) -> Tensor:
        if min(self._sizes) == max(self._sizes):
            return by_choice.flatten(-2)
        return torch.cat([by_choice[..., choice, :size] for choice, size in enumerate(self._sizes)], -1)

    def _by_choice(self, flat: Tensor) -> Tensor:
        """[batch, sum(sizes)] to [batch, choices, max(sizes)], padded with impossible options."""
        widest = max(self._sizes)
        if min(self._sizes) == widest:
            return flat.unflatten(-1, (-1, widest))
        parts = flat.split(list(self._sizes), -1)
        return torch.stack([pad(part, (0, widest - part.shape[-1]), value=-math.inf) for part in parts], -2)


class EpsilonGreedy(Categorical):
    """The legal action of the highest value, or with probability `epsilon` any legal action."""

    def __init__(self, values: Tensor, epsilon: Tensor, masks: Tensor | None = None) -> None:
        self._sizes = values.shape[-1:]
        self._values, self._epsilon, self._masks = values, epsilon.clone(), masks
        legal_values = values if masks is None else values.masked_fill(~masks, -math.inf)
        self._best = legal_values.argmax(-1, keepdim=True)

    @cached_property
    def log_probs(self) -> Tensor:  # type: ignore[override]
        """Computed on demand, since greedy acting needs none."""
        legal = torch.ones_like(self._values, dtype=torch.bool) if self._masks is None else self._masks
        explored = self._epsilon * legal / legal.sum(-1, keepdim=True)
        probabilities = explored + (1 - self._epsilon) * one_hot(self._best[..., 0], self._sizes[0])
        return self._by_choice(probabilities.log()).log_softmax(-1)

    def mode(self) -> Tensor:
        return self._best.float()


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
        z_scores = self._z_scores(actions)
        terms = torch.where(actions == low, torch.special.log_ndtr(z_scores), self._log_densities(actions))
        terms = torch.where(actions == high, torch.special.log_ndtr(-z_scores), terms)
        terms = terms.masked_fill(low == high, 0.0)
        return terms.masked_fill((actions < low) | (actions > high), -math.inf).sum(-1)

    def _z_scores(self, actions: Tensor) -> Tensor:
        return (actions - self.mean) / self.log_std.exp()

    def _log_densities(self, actions: Tensor) -> Tensor:
        return -0.5 * self._z_scores(actions).square() - (self.log_std + HALF_LOG_TAU)


class Hybrid:
    """A Gaussian beside independent choices. It has the first columns of an action, and of the noise."""

    def __init__(self, gaussian: Gaussian, categorical: Categorical) -> None:
        self.gaussian, self.categorical = gaussian, categorical
        self.parts = gaussian, categorical
        self._width = gaussian.mean.shape[-1]

    def sample(self, noise: Tensor) -> Tensor:
        normal_noise, gumbel_noise = noise.tensor_split([self._width], -1)
        return torch.cat([self.gaussian.sample(normal_noise), self.categorical.sample(gumbel_noise)], -1)

    def mode(self) -> Tensor:
        return torch.cat([self.gaussian.mode(), self.categorical.mode()], -1)

    def log_prob(self, actions: Tensor) -> Tensor:
        numbers, choices = actions.tensor_split([self._width], -1)
        return self.gaussian.log_prob(numbers) + self.categorical.log_prob(choices)

    def entropy(self) -> Tensor:
        return self.gaussian.entropy() + self.categorical.entropy()


class SquashedGaussian:
    """tanh of independent normals (Haarnoja et al. 2018, appendix C)."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean
        self.log_std = log_std

    def sample(self, normal_noise: Tensor) -> Tensor:
        return self.sample_with_log_prob(normal_noise)[0]

    def mode(self) -> Tensor:
        return self.mean.tanh()

    def sample_with_log_prob(self, normal_noise: Tensor) -> tuple[Tensor, Tensor]:
        """A reparameterized sample, and its log-probability, which stays exact where tanh rounds to 1."""
        unsquashed = torch.addcmul(self.mean, self.log_std.exp(), normal_noise)
        return unsquashed.tanh(), self._log_densities(unsquashed, normal_noise).sum(-1)

    def log_densities(self, actions: Tensor) -> Tensor:
        """Each dimension's log-density. An action rounded to a bound counts as the float32 just inside."""
        inside = 1 - torch.finfo(torch.float32).eps / 2
        unsquashed = actions.clamp(-inside, inside).atanh()
        return self._log_densities(unsquashed, (unsquashed - self.mean) / self.log_std.exp())

    def _log_densities(self, unsquashed: Tensor, z_scores: Tensor) -> Tensor:
        """log(1 - tanh(u)^2) = 2 (log 2 - u - softplus(-2u))"""
        log_jacobians = 2 * (math.log(2) - unsquashed - softplus(-2 * unsquashed))
        return -0.5 * z_scores.square() - HALF_LOG_TAU - self.log_std - log_jacobians


Distribution = Categorical | Gaussian | Hybrid | SquashedGaussian
