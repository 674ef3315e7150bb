"""Attention that lets completions share their prompt, plugged into transformers' attention interface.

Everything else in a transformer treats each token alone. So a batch can be one unpadded sequence that holds
each prompt once, as long as attention knows who sees whom. A plan, passed down with the model's arguments,
tells it. There is no KV cache to lose under gradient checkpointing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "corral"


class Plan(Protocol):
    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        """Each of the three is [batch, heads, tokens, width]. Returns [batch, tokens, heads, width]."""


class _Branches(NamedTuple):
    """The completions of one prompt, padded on the right to one length."""

    rows: int
    padded: Tensor
    """For each padded place, its token among the completions' tokens."""
    real: Tensor
    """For each of those tokens, its padded place."""
    mask: Tensor


class Tree:
    """Each prompt, followed by its completions. A completion sees its prompt and itself."""

    def __init__(self, groups: Sequence[tuple[int, Sequence[int]]], device: torch.device) -> None:
        """`groups` gives each prompt's length, and its completions' lengths."""
        self._sizes: list[int] = []
        self._branches: list[_Branches | None] = []
        for prompt_length, lengths in groups:
            lengths = [length for length in lengths if length]
            if len(lengths) <= 1:  # Ordinary causal attention, which needs no mask.
                self._sizes += [prompt_length + sum(lengths), 0]
                self._branches.append(None)
                continue
            is_real = (
                torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
            )
            mask = torch.full((max(lengths), prompt_length + max(lengths)), -torch.inf, device=device)
            padded, real = is_real.flatten().cumsum(0) - 1, is_real.flatten().nonzero()[:, 0]
            self._sizes += [prompt_length, sum(lengths)]
            self._branches.append(_Branches(len(lengths), padded, real, mask.triu(prompt_length + 1)))

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        # Each piece is [tokens, heads, width].
        pieces = list(
            zip(
                *(part.squeeze(0).transpose(0, 1).split(self._sizes) for part in (query, key, value)),
                strict=True,
            )
        )
        outputs = []
        for trunk, twigs, branches in zip(pieces[::2], pieces[1::2], self._branches, strict=True):
            outputs.append(
                _attention(*(part[None] for part in trunk), scale=scale, is_causal=True).squeeze(0)
            )
            if branches:
                queries, *own = (
                    part.index_select(0, branches.padded).unflatten(0, (branches.rows, -1)) for part in twigs
                )
                keys, values = (
                    torch.cat([shared.expand(branches.rows, -1, -1, -1), part], 1)
                    for shared, part in zip(trunk[1:], own, strict=True)
                )
                attended = _attention(
                    queries, keys, values, scale=scale, attn_mask=branches.mask.to(queries.dtype)
                )
                outputs.append(attended.flatten(0, 1).index_select(0, branches.real))
        return torch.cat(outputs)[None]


class Decoder:
    """The keys and values of the rows being generated. Its first pass reads the prompts, each once."""

    def __init__(
        self, lengths: Sequence[int], rows: Sequence[int], new_tokens: int, device: torch.device
    ) -> None:
        """Prompt i has `lengths[i]` tokens and `rows[i]` rows."""
        self._lengths, self._rows = list(lengths), rows
        self._tree = Tree([(length, ()) for length in lengths], device)
        self._caches: dict[nn.Module, Tensor] = {}
        """[key or value, rows, heads, places, width], with the prompts padded on the left."""
        self._filled = max(lengths)
        self._places = self._filled + new_tokens
        padding = torch.tensor(
            [self._filled - n for n, count in zip(lengths, rows, strict=True) for _ in range(count)]
        )
        self._mask = (torch.arange(self._places) >= padding[:, None, None, None]).to(device)

    def advance(self) -> None:
        """Call before each pass over one new token a row."""
        self._filled += 1

    def move(self, source: int, target: int) -> None:
        """Put a live row in a finished one's place, so that the live rows are always the first ones."""
        self._mask[target] = self._mask[source]
        for cache in self._caches.values():
            cache[:, target, :, : self._filled] = cache[:, source, :, : self._filled]

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        if layer not in self._caches:
            self._caches[layer] = self._cache_prompts(torch.cat([key.to(value.dtype), value]))
            return self._tree.attend(layer, query, key, value, scale)
        rows, heads, _, width = query.shape
        keys, values = self._caches[layer][:, :rows, :, : self._filled]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        # The query heads that share a key head stand in as its queries, so that no key is copied.
        grouped = query.reshape(rows, keys.shape[1], -1, width).to(keys.dtype)
        mask = self._mask[:rows, ..., : self._filled]
        return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).reshape(
            rows, 1, heads, width
        )

    def _cache_prompts(self, pairs: Tensor) -> Tensor:
        cache = pairs.new_empty(2, sum(self._rows), pairs.shape[1], self._places, pairs.shape[3])
        for rows, prompt in zip(cache.split(list(self._rows), 1), pairs.split(self._lengths, 2), strict=True):
            start = self._filled - prompt.shape[2]
            rows[..., :start, :], rows[..., start : self._filled, :] = 0, prompt[:, None]
        return cache


def _attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """In and out as [batch, tokens, heads, width]."""
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    return scaled_dot_product_attention(query, key, value, enable_gqa=True, **options).transpose(1, 2)


def _planned_attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *arguments: Any,
    plan: Plan | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if plan is None:
        return AttentionInterface()["sdpa"](layer, query, key, value, *arguments, **options)
    if any(options.get(name) is not None for name in ("sliding_window", "softcap", "s_aux", "position_bias")):
        raise NotImplementedError("this attention is more than causal")
    return plan.attend(layer, query, key, value, options.get("scaling")), None


AttentionInterface.register(NAME, _planned_attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
