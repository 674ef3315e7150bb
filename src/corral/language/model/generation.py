"""Sampling. Only the temperature shapes it, so completions come from the distribution that is trained."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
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
from corral.language.model.causal import LanguageModel
from corral.language.model.rows import in_batches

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
        self._model = model
        self._end_tokens = end_tokens
        self._budget = budget

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], max_new_tokens: int, temperature: float) -> list[Tokens]:
        def fits(rows: list[Request]) -> bool:
            lengths = {len(row.prompt) for row in rows}
            if len(lengths) > 1 and not self._model.ignores_left_padding:
                return False
            if len(rows) > 1 and not self._keeps_rows_apart:
                return False
            return len(rows) * (max(lengths) + max_new_tokens) <= self._budget

        completions = []
        decode = self._decode_shared if self._model.shares_prompts else self._decode_plain
        with self._model.precision():
            for batch in in_batches(requests, fits):
                rngs = [np.random.default_rng(request.seed) for request in batch]
                draws = [rng.random(max_new_tokens, np.float32) for rng in rngs]
                uniforms = torch.as_tensor(np.stack(draws), device=self._model.device)
                completions += decode([request.prompt for request in batch], uniforms, temperature)
        return completions

    def _decode_shared(self, prompts: list[Tokens], uniforms: Tensor, temperature: float) -> list[Tokens]:
        model = self._model
        tensor = partial(torch.tensor, device=model.device)
        distinct = [prompt for prompt, _ in groupby(prompts)]
        counts = [len(list(same)) for _, same in groupby(prompts)]
        lengths = list(map(len, distinct))
        decoder = Decoder(lengths, counts, uniforms.shape[1], model.device)
        packed = tensor([[token for prompt in distinct for token in prompt]])
        positions = tensor([[position for length in lengths for position in range(length)]])
        prompt_ends = tensor(list(accumulate(lengths))) - 1
        states = model.run(packed, positions, decoder)
        logits = model.head(states[0, prompt_ends]).repeat_interleave(tensor(counts), 0)

        completions: list[Tokens] = [[] for _ in prompts]
        live = list(range(len(prompts)))
        with _transposed_linears(model):
            for step in range(uniforms.shape[1]):
                tokens = _sample(logits, uniforms[live, step], temperature).tolist()
                for row, token in zip(live, tokens, strict=True):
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
        def choose(step: int, logits: Tensor) -> Tensor:
            return _sample(logits, uniforms[:, step], temperature)

        completions = self._generate(prompts, uniforms.shape[1], choose, sorted(self._end_tokens))
        return list(map(self._without_padding, completions))

    @cached_property
    def _keeps_rows_apart(self) -> bool:
        """Whether a row is blind to its batch. transformers' RWKV mixes the cached states of its rows."""
        if self._model.ignores_left_padding:
            return True
        seen = []

        def choose(step: int, logits: Tensor) -> Tensor:
            seen.append(logits[1].clone())
            return logits.new_ones(2, dtype=torch.long)

        for neighbour in ([1, 2], [3, 0]):
            self._generate([neighbour, [2, 3]], 3, choose, ends=[])
        return torch.equal(seen[2], seen[5])

    def _generate(
        self, prompts: list[Tokens], steps: int, choose: Callable[[int, Tensor], Tensor], ends: Tokens
    ) -> list[Tokens]:
        """Any architecture, through transformers' own loop, which is made to take the tokens chosen here."""
        model = self._model.inner
        width = max(map(len, prompts))

        def force(so_far: Tensor, logits: Tensor) -> Tensor:
            chosen = choose(so_far.shape[1] - width, logits)
            return torch.full_like(logits, -torch.inf).scatter(1, chosen[:, None], 0.0)

        left_padded = [[-1] * (width - len(prompt)) + prompt for prompt in prompts]
        padded = torch.tensor(left_padded, device=model.device)
        own_settings = model.generation_config  # It may hold penalties that would bend the distribution.
        model.generation_config = GenerationConfig(
            max_new_tokens=steps, eos_token_id=ends or None, pad_token_id=ends[0] if ends else 0
        )
        try:
            attended = (padded >= 0).long()
            output = model.generate(padded.clamp(min=0), attention_mask=attended, logits_processor=[force])
        finally:
            model.generation_config = own_settings
        return output[:, width:].tolist()

    def _without_padding(self, tokens: Tokens) -> Tokens:
        ends = [index for index, token in enumerate(tokens) if token in self._end_tokens]
        return tokens[: ends[0] + 1] if ends else tokens


def _sample(logits: Tensor, uniforms: Tensor, temperature: float) -> Tensor:
    if not logits.amax(-1).isfinite().all():
        raise Diverged("The model's logits are NaN or infinite: training diverged. Try a lower lr.")
    return sample_tokens(logits, uniforms, temperature)


@contextmanager
def _transposed_linears(model: LanguageModel) -> Iterator[None]:
    """For a few rows, a CPU's BLAS computes W x' about twice as fast as the x W' of `nn.Linear`."""
    applies = model.device.type == "cpu" and not model.is_bf16
    layers = [layer for layer in model.inner.modules() if applies and type(layer) is nn.Linear]
    for layer in layers:
        vars(layer)["forward"] = partial(_transposed_linear, layer.weight, layer.bias)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _transposed_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    if len(inputs) not in _FEW_ROWS:
        return nn.functional.linear(inputs, weight, bias)
    outputs = weight.mm(inputs.flatten(0, -2).T).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs.add_(bias)
