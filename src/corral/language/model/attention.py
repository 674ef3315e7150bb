"""Attention that lets completions share their prompt, plugged into transformers' attention interface.

Everything else in a transformer treats each token alone. So a batch can be one unpadded sequence that holds
each prompt once, as long as attention knows who sees whom. A plan, passed down with the model's arguments,
tells it. There is no KV cache to lose under gradient checkpointing.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "corral"

Groups = Sequence[tuple[int, Sequence[int]]]
"""Each prompt's length, and the lengths of the rows that follow it."""


class Plan(Protocol):
    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        """Each of the three is [batch, heads, tokens, width]. Returns [batch, tokens, heads, width]."""


class _Layout(NamedTuple):
    """How one prompt's completions are padded on the right to one length."""

    rows: int
    pad_index: Tensor
    """For each padded position, the index of its token among the completions' tokens."""
    unpad_index: Tensor
    """For each of those tokens, its padded position."""
    mask: Tensor

    def pad(self, packed: Tensor) -> Tensor:
        return packed.index_select(0, self.pad_index).unflatten(0, (self.rows, -1))


class Packed(NamedTuple):
    """Rows as one sequence, which holds each prompt once."""

    tokens: list[int]
    positions: list[int]
    groups: Groups
    places: list[list[int]]
    """For each row, where its prompt's last token lies, and then each of its own."""

    @classmethod
    def of(cls, rows: Iterable[tuple[list[int], Sequence[int]]]) -> "Packed":
        """Each row is a prompt, and the tokens that follow it."""
        tokens: list[int] = []
        positions: list[int] = []
        groups, places = [], []
        for prompt, members in groupby(rows, lambda row: row[0]):
            tokens += prompt
            positions += range(len(prompt))
            prompt_end, lengths = len(tokens) - 1, []
            for _, own in members:
                places.append([prompt_end, *range(len(tokens), len(tokens) + len(own))])
                tokens += own
                positions += range(len(prompt), len(prompt) + len(own))
                lengths.append(len(own))
            groups.append((len(prompt), lengths))
        return cls(tokens, positions, groups, places)


class SharedPrompts:
    """Each prompt, followed by its completions. A completion sees its prompt and itself."""

    def __init__(self, groups: Groups, device: torch.device) -> None:
        self._sizes: list[int] = []
        self._layouts: list[_Layout | None] = []
        for prompt_length, lengths in groups:
            lengths = [length for length in lengths if length]
            if len(lengths) <= 1:  # Ordinary causal attention, which needs no mask.
                self._sizes += [prompt_length + sum(lengths), 0]
                self._layouts.append(None)
                continue
            longest = max(lengths)
            is_real = torch.arange(longest, device=device) < torch.tensor(lengths, device=device)[:, None]
            pad_index = is_real.flatten().cumsum(0) - 1
            unpad_index = is_real.flatten().nonzero()[:, 0]
            mask = torch.full((longest, prompt_length + longest), -torch.inf, device=device)
            causal_mask = mask.triu(prompt_length + 1)
            self._sizes += [prompt_length, sum(lengths)]
            self._layouts.append(_Layout(len(lengths), pad_index, unpad_index, causal_mask))

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        # Prompts and completions alternate. Each piece is a query, key and value of [tokens, heads, width].
        splits = [part.squeeze(0).transpose(0, 1).split(self._sizes) for part in (query, key, value)]
        pieces = list(zip(*splits, strict=True))
        outputs = []
        for prompt, completions, layout in zip(pieces[::2], pieces[1::2], self._layouts, strict=True):
            attended = _attention(*(part[None] for part in prompt), scale=scale, is_causal=True)
            outputs.append(attended.squeeze(0))
            if layout:
                queries, keys, values = map(layout.pad, completions)
                _, prompt_keys, prompt_values = prompt
                keys = torch.cat([prompt_keys.expand(layout.rows, -1, -1, -1), keys], 1)
                values = torch.cat([prompt_values.expand(layout.rows, -1, -1, -1), values], 1)
                mask = layout.mask.to(queries.dtype)
                attended = _attention(queries, keys, values, scale=scale, attn_mask=mask)
                outputs.append(attended.flatten(0, 1).index_select(0, layout.unpad_index))
        return torch.cat(outputs)[None]


class Decoder:
    """The KV cache of the rows being generated. The first pass is the prefill, of each prompt once."""

    def __init__(self, groups: Groups, new_tokens: int, device: torch.device) -> None:
        """A row starts as its group's prompt, and then its own history, which may be empty."""
        self._groups = groups
        self._prefill = SharedPrompts(groups, device)
        self._caches: dict[nn.Module, Tensor] = {}
        """[key or value, rows, heads, positions, width], with the rows padded on the left."""
        lengths = [prompt + history for prompt, histories in groups for history in histories]
        self._filled = max(lengths)
        self._capacity = self._filled + new_tokens
        padding = self._filled - torch.tensor(lengths)
        self._mask = (torch.arange(self._capacity) >= padding[:, None, None, None]).to(device)

    def advance(self) -> None:
        """Make room for one more token per row. Call it before each pass after the prefill."""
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
            return self._prefill.attend(layer, query, key, value, scale)
        rows, heads, _, width = query.shape
        keys, values = self._caches[layer][:, :rows, :, : self._filled]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        # The query heads that share a key head stand in as its queries, so that no key is copied.
        grouped = query.reshape(rows, keys.shape[1], -1, width).to(keys.dtype)
        mask = self._mask[:rows, ..., : self._filled]
        attended = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        return attended.reshape(rows, 1, heads, width)

    def _cache_prompts(self, pairs: Tensor) -> Tensor:
        cache = pairs.new_empty(2, len(self._mask), pairs.shape[1], self._capacity, pairs.shape[3])
        sizes = [size for prompt, histories in self._groups for size in (prompt, *histories)]
        rows, pieces = iter(cache.unbind(1)), iter(pairs.split(sizes, 2))
        for _, histories in self._groups:
            prompt = next(pieces)
            for length in histories:
                row, middle = next(rows), self._filled - length
                start = middle - prompt.shape[2]
                row[:, :, :start] = 0
                row[:, :, start:middle] = prompt
                row[:, :, middle : self._filled] = next(pieces)
        return cache


def _attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """In and out as [batch, tokens, heads, width]."""
    # Not enable_gqa: on CUDA, with a mask or in float32, only the kernel of quadratic memory has it.
    if (repeats := query.shape[2] // key.shape[2]) > 1:
        key, value = (part.repeat_interleave(repeats, 2) for part in (key, value))
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    return scaled_dot_product_attention(query, key, value, **options).transpose(1, 2)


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
