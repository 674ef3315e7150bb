"""Maths over a vocabulary."""

import math

import torch
from torch import Tensor


def token_log_probs(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """log softmax(logits / temperature) at `tokens`, in float32. [n, vocabulary] and [n] to [n]."""
    scaled = logits.float() if temperature == 1 else logits.float() / temperature
    return -torch.nn.functional.cross_entropy(scaled, tokens, reduction="none")


def sample_tokens(logits: Tensor, uniforms: Tensor, temperature: float) -> Tensor:
    """Inverse-CDF sampling of one token per row, or at temperature 0 the likeliest token.

    Each row brings its own number in `uniforms`, so its sample does not depend on the rest of the batch.
    """
    if temperature == 0:
        return logits.argmax(-1)
    cumulative = (logits.float() / temperature).softmax(-1).cumsum(-1)
    chosen = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    return chosen.squeeze(1).clamp(max=logits.shape[-1] - 1)


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that `k` of the samples, drawn without replacement, hold a pass (Chen et al. 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
