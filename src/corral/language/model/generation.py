"""Sampling. Only the temperature shapes it, so completions come from the distribution that is trained."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, groupby
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from corral.core.errors import Diverged
from corral.functional.tokens import sample_tokens
from corral.language.data.prompts import Tokens
from corral.language.model.attention import Decoder
from corral.language.model.batching import in_batches
from corral.language.model.causal import LanguageModel

_FEW_ROWS = range(4, 65)


class Request(NamedTuple):
    prompt: Tokens
    seed: int
    """Decides the completion, whichever batch or rank it lands in."""


class Generator(Protocol):
    """All that a serving engine would have to offer: training computes its own log-probabilities."""

    def generate(self, requests: Sequence[Request], max_new_tokens: int, temperature: float) -> list[Tokens]:
        """A completion for each request from the current weights, with its end token if it reached one."""


class LocalGenerator:
    """Generates with the model that trains, at most `budget` tokens' worth of rows at a time."""

    def __init__(self, model: LanguageModel, end_tokens: frozenset[int], budget: int) -> None:
        self._model, self._end_tokens, self._budget = model, end_tokens, budget

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], max_new_tokens: int, temperature: float) -> list[Tokens]:
        def fits(rows: list[Request]) -> bool:
            return len(rows) * (max(len(row.prompt) for row in rows) + max_new_tokens) <= self._budget

        completions = []
        decode = self._decode_shared if self._model.shares_prompts else self._decode_plain
        with self._model.precision():
            for batch in in_batches(requests, fits):
                draws = [
                    np.random.default_rng(request.seed).random(max_new_tokens, np.float32)
                    for request in batch
                ]
                uniforms = torch.as_tensor(np.stack(draws), device=self._model.device)
                completions += decode([request.prompt for request in batch], uniforms, temperature)
        return completions

    def _decode_shared(self, prompts: list[Tokens], uniforms: Tensor, temperature: float) -> list[Tokens]:
        model, tensor = self._model, partial(torch.tensor, device=self._model.device)
        distinct, counts = zip(*((prompt, len(list(same))) for prompt, same in groupby(prompts)), strict=True)
        lengths = list(map(len, distinct))
        decoder = Decoder(lengths, counts, uniforms.shape[1], model.device)
        packed = tensor([[token for prompt in distinct for token in prompt]])
        states = model.run(
            packed, tensor([[place for length in lengths for place in range(length)]]), decoder
        )
        logits = model.head(states[0, tensor(list(accumulate(lengths))) - 1]).repeat_interleave(
            tensor(counts), 0
        )

        completions: list[Tokens] = [[] for _ in prompts]
        live = list(range(len(prompts)))
        with _thin_products(model):
            for step in range(uniforms.shape[1]):
                for row, token in zip(
                    live, _sample(logits, uniforms[live, step], temperature).tolist(), strict=True
                ):
                    completions[row].append(token)
                for place in reversed(range(len(live))):
                    if completions[live[place]][-1] in self._end_tokens:
                        decoder.move(len(live) - 1, place)
                        live[place] = live[-1]
                        live.pop()
                if not live or step + 1 == uniforms.shape[1]:
                    break
                decoder.advance()
                latest = tensor([completions[row][-1:] for row in live])
                positions = tensor([[len(prompts[row]) + step] for row in live])
                logits = model.head(model.run(latest, positions, decoder)[:, 0])
        return completions

    def _decode_plain(self, prompts: list[Tokens], uniforms: Tensor, temperature: float) -> list[Tokens]:
        """Any architecture, through transformers' own loop, which is made to take the tokens sampled here."""
        model, width = self._model.inner, max(map(len, prompts))

        def force(so_far: Tensor, logits: Tensor) -> Tensor:
            chosen = _sample(logits, uniforms[:, so_far.shape[1] - width], temperature)
            return torch.full_like(logits, -torch.inf).scatter(1, chosen[:, None], 0.0)

        ends = sorted(self._end_tokens)
        padded = torch.tensor(
            [[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device
        )
        own_settings = model.generation_config  # It may hold penalties that would bend the distribution.
        model.generation_config = GenerationConfig(
            max_new_tokens=uniforms.shape[1], eos_token_id=ends or None, pad_token_id=ends[0] if ends else 0
        )
        try:
            output = model.generate(
                padded.clamp(min=0), attention_mask=(padded >= 0).long(), logits_processor=[force]
            )
        finally:
            model.generation_config = own_settings
        rows = output[:, width:].tolist()
        return [
            row[: next((n + 1 for n, token in enumerate(row) if token in self._end_tokens), None)]
            for row in rows
        ]


def _sample(logits: Tensor, uniforms: Tensor, temperature: float) -> Tensor:
    if not logits.amax(-1).isfinite().all():
        raise Diverged("The model's logits are NaN or infinite: training diverged. Try a lower lr.")
    return sample_tokens(logits, uniforms, temperature)


@contextmanager
def _thin_products(model: LanguageModel) -> Iterator[None]:
    """For a few rows, a CPU's BLAS computes W x' about twice as fast as the x W' of `nn.Linear`."""
    applies = model.device.type == "cpu" and not model.is_bf16
    layers = [layer for layer in model.inner.modules() if applies and type(layer) is nn.Linear]
    for layer in layers:
        vars(layer)["forward"] = partial(_thin_product, layer.weight, layer.bias)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _thin_product(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    if len(inputs) not in _FEW_ROWS:
        return nn.functional.linear(inputs, weight, bias)
    outputs = weight.mm(inputs.flatten(0, -2).T).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs.add_(bias)
