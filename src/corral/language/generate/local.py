"""Sampling. Only the temperature shapes it, so completions come from the distribution that is trained."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from corral.core.errors import Diverged, InputError
from corral.core.protocols import Metrics
from corral.functional.tokens import sample_tokens, token_log_probs
from corral.language.data.prompts import Tokens
from corral.language.generate.base import Request, Sample
from corral.language.model.attention import Decoder, Packed
from corral.language.model.causal import LanguageModel
from corral.language.model.rows import in_batches


class LocalGenerator:
    """Generates with the model that trains, at most `budget` tokens' worth of rows at a time."""

    def __init__(self, model: LanguageModel, end_tokens: frozenset[int], budget: int) -> None:
        self._model = model
        self._end_tokens = end_tokens
        self._budget = budget

    def with_current_weights(self) -> AbstractContextManager[Metrics]:
        return nullcontext({})

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], temperature: float) -> list[Sample]:
        samples = []
        decode = self._decode_shared if self._model.shares_prompts else self._decode_plain
        with self._model.precision():
            for batch in in_batches(requests, self._fits):
                steps = max(request.limit for request in batch)
                draws = [np.random.default_rng(request.seed).random(steps, np.float32) for request in batch]
                uniforms = torch.as_tensor(np.stack(draws), device=self._model.device)
                samples += decode(batch, uniforms, temperature)
        return samples

    def close(self) -> None:
        """It holds nothing."""

    def _fits(self, rows: list[Request]) -> bool:
        lengths, limits = {len(row.prompt) + len(row.history) for row in rows}, {row.limit for row in rows}
        if len(lengths) > 1 and not self._model.ignores_left_padding:
            return False
        # In transformers' loop a finished row goes on, and might pass the end of the context.
        if len(limits) > 1 and not self._model.shares_prompts:
            return False
        if len(rows) > 1 and not self._keeps_rows_apart:
            return False
        return len(rows) * (max(lengths) + max(limits)) <= self._budget

    def _decode_shared(self, requests: list[Request], uniforms: Tensor, temperature: float) -> list[Sample]:
        model = self._model
        tensor = partial(torch.tensor, device=model.device)
        packed = Packed.of((request.prompt, request.history) for request in requests)
        decoder = Decoder(packed.groups, uniforms.shape[1], model.device)
        states = model.run(tensor([packed.tokens]), tensor([packed.positions]), decoder)
        ends, rows = tensor([places[-1] for places in packed.places]).unique(return_inverse=True)
        logits = model.head(states[0, ends])[rows]

        lengths = [len(request.prompt) + len(request.history) for request in requests]
        samples, live = [Sample([], []) for _ in requests], list(range(len(requests)))
        for step in range(uniforms.shape[1]):
            tokens, log_probs = _sample(logits, uniforms[live, step], temperature)
            for row, token, log_prob in zip(live, tokens.tolist(), log_probs.tolist(), strict=True):
                samples[row].tokens.append(token)
                samples[row].log_probs.append(log_prob)
            for place, row in reversed(list(enumerate(live))):
                if samples[row].tokens[-1] in self._end_tokens or step + 1 == requests[row].limit:
                    decoder.move(len(live) - 1, place)
                    live[place] = live[-1]
                    live.pop()
            if not live:
                break
            decoder.advance()
            latest = tensor([samples[row].tokens[-1:] for row in live])
            positions = tensor([[lengths[row] + step] for row in live])
            logits = model.head(model.run(latest, positions, decoder)[:, 0])
        return samples

    def _decode_plain(self, requests: list[Request], uniforms: Tensor, temperature: float) -> list[Sample]:
        log_probs = torch.zeros_like(uniforms)

        def choose(step: int, logits: Tensor) -> Tensor:
            tokens, log_probs[:, step] = _sample(logits, uniforms[:, step], temperature)
            return tokens

        prompts = [[*request.prompt, *request.history] for request in requests]
        padded = self._generate(prompts, uniforms.shape[1], choose, sorted(self._end_tokens))
        rows = zip(map(self._without_padding, padded), log_probs.tolist(), strict=True)
        return [Sample(tokens, own[: len(tokens)]) for tokens, own in rows]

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


class GatheredGenerator:
    """For a sharded model. Through its layers each token would gather them all, so it gathers them once."""

    def __init__(self, model: LanguageModel, end_tokens: frozenset[int], budget: int) -> None:
        self._model = model
        self._make = partial(LocalGenerator, end_tokens=end_tokens, budget=budget)
        self._whole: LocalGenerator | None = None
        self._is_gathered = False

    @contextmanager
    def with_current_weights(self) -> Iterator[Metrics]:
        assert self._model.sharding
        with self._model.sharding.gathered() as module:
            self._whole = self._whole or self._make(LanguageModel(module, bf16=self._model.is_bf16))
            self._is_gathered = True
            try:
                yield {}
            finally:
                self._is_gathered = False

    def generate(self, requests: Sequence[Request], temperature: float) -> list[Sample]:
        if not (self._whole and self._is_gathered):
            raise InputError("One rank cannot act with a sharded model. Use load_policy on a checkpoint.")
        return self._whole.generate(requests, temperature)

    def close(self) -> None:
        """It holds nothing between steps."""


def _sample(logits: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-probability."""
    if not logits.amax(-1).isfinite().all():
        raise Diverged("The model's logits are NaN or infinite: training diverged. Try a lower lr.")
    tokens = sample_tokens(logits, uniforms, temperature)
    return tokens, token_log_probs(logits, tokens, temperature or 1.0)
