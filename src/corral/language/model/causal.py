"""A causal model as a function from prompts and completions to log-probabilities."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from corral.core.errors import InputError
from corral.functional.tokens import token_log_probs
from corral.language.data.prompts import Tokens
from corral.language.model import attention
from corral.language.model.products import fast_products
from corral.language.model.rows import Row, in_batches
from corral.runtime import ranks

if TYPE_CHECKING:
    from corral.language.model.sharding import Sharding

Result = TypeVar("Result")

MAX_LOGITS = 2**25
"""Logits held at once: 128 MB."""


class TokenOutputs(NamedTuple):
    """A value for each target of each row in turn."""

    log_probs: Tensor
    states: Tensor
    """The last hidden state before the token."""


class LanguageModel:
    def __init__(
        self,
        module: Any,
        *,
        bf16: bool = False,
        gradient_checkpointing: bool = False,
        sharding: "Sharding | None" = None,
    ) -> None:
        """`module` is a transformers causal model, with or without peft around it."""
        self.module, self.sharding = module, sharding
        self.inner = module.get_base_model() if hasattr(module, "peft_config") else module
        self.device: torch.device = self.inner.device
        self.head = self.inner.get_output_embeddings()
        self.is_bf16, self.is_sharded = bf16, sharding is not None
        self._linears = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
        self.shares_prompts = self._try_sharing()
        # Only generation pads on the left, and that never goes through sharded layers.
        self.ignores_left_padding = self.shares_prompts or self.is_sharded or self._try_left_padding()
        if gradient_checkpointing:
            self._checkpoint_layers()

    def precision(self) -> AbstractContextManager[Any]:
        if self.is_bf16:
            return torch.autocast(self.device.type, torch.bfloat16)
        is_fast = self.device.type == "cpu" and self.head.weight.dtype == torch.float32
        return fast_products(self._linears) if is_fast else nullcontext()

    def read(self, rows: Sequence[Row], temperature: float) -> TokenOutputs:
        with self.precision():
            return self._pass(
                self._read_shared if self.shares_prompts else self._read_plain, rows, temperature
            )

    def states(self, rows: Sequence[Row]) -> Tensor:
        """`read(rows).states`, without the cost of the vocabulary where that can be spared."""
        if not self.shares_prompts:
            return self.read(rows, 1.0).states
        with self.precision():
            return self._pass(self._shared_states, rows)

    def each_micro_batch(
        self, work: Callable[[list[Row]], Result], rows: Sequence[Row], budget: int
    ) -> list[Result]:
        """What `work` gives for each micro-batch in turn. The ranks share them, and each gets all results."""
        own = list(self.micro_batches(ranks.own_share(rows), budget))
        if not self.is_sharded:
            return list(chain(*ranks.gather(lambda: list(map(work, own)))))
        most = max(ranks.gather(lambda: len(own)))
        results = list(map(work, own))
        for _ in range(most - len(own)):  # The other ranks need this one's weights for each of their passes.
            work([replace(min(rows, key=lambda row: len(row.prompt) + len(row.tokens)), weight=0.0)])
        return list(chain(*ranks.gather(lambda: results)))

    def _pass(self, work: Callable[..., Result], *arguments: Any) -> Result:
        return self.sharding.within(partial(work, *arguments)) if self.sharding else work(*arguments)

    def run(self, tokens: Tensor, positions: Tensor, plan: attention.Plan) -> Tensor:
        """The last hidden states of [batch, tokens], with attention as `plan` lays it out."""
        unused_mask = torch.zeros(1, 1, 1, 1, device=self.device)  # Given a 4-D mask, the model builds none.
        return self.inner.base_model(
            input_ids=tokens, position_ids=positions, attention_mask=unused_mask, use_cache=False, plan=plan
        ).last_hidden_state

    def micro_batches(self, rows: Sequence[Row], budget: int) -> Iterator[list[Row]]:
        """Split rows into batches of at most `budget` tokens. A longer row is a batch by itself."""
        return in_batches(rows, lambda batch: self._cost(batch) <= budget)

    def _cost(self, rows: Sequence[Row]) -> int:
        if not self.shares_prompts:
            return len(rows) * max(len(row.prompt) + len(row.tokens) for row in rows)
        prompts = [prompt for prompt, _ in groupby(rows, lambda row: row.prompt)]
        return sum(map(len, prompts)) + sum(len(row.tokens) for row in rows)

    def _shared_states(self, rows: Sequence[Row]) -> Tensor:
        packed = attention.Packed.of((row.prompt, row.tokens[:-1]) for row in rows)
        predicting = [at for row, own in zip(rows, packed.places, strict=True) for at in row.of_targets(own)]
        plan = attention.SharedPrompts(packed.groups, self.device)
        states = self.run(self._tensor([packed.tokens]), self._tensor([packed.positions]), plan)
        return states.squeeze(0).index_select(0, self._tensor(predicting))

    def _read_shared(self, rows: Sequence[Row], temperature: float) -> TokenOutputs:
        def log_probs(states: Tensor, tokens: Tensor) -> Tensor:
            return token_log_probs(self.head(states), tokens, temperature)

        states = self._shared_states(rows)
        tokens = self._tensor([token for row in rows for token in row.targets])
        size = max(MAX_LOGITS // self.head.weight.shape[0], 1)
        # Past one chunk, each chunk's logits are dropped, and computed again in the backward pass.
        compute = partial(self._checkpointed, log_probs) if len(tokens) > size else log_probs
        chunks = list(map(compute, states.split(size), tokens.split(size)))
        return TokenOutputs(torch.cat(chunks), states)

    def _read_plain(self, rows: Sequence[Row], temperature: float) -> TokenOutputs:
        """Any architecture: whole rows, padded on the right, where no real token can see the padding."""
        inputs = [self._tensor(row.prompt + row.tokens[:-1]) for row in rows]
        attended = pad_sequence([torch.ones_like(row) for row in inputs], batch_first=True)
        predicting = torch.zeros_like(attended, dtype=torch.bool)
        for own, row in zip(predicting, rows, strict=True):
            own[len(row.prompt) - 1 :][row.of_targets(list(range(len(row.tokens))))] = True
        output = self.inner(
            input_ids=pad_sequence(inputs, batch_first=True),
            attention_mask=attended,
            use_cache=False,
            output_hidden_states=True,
        )
        tokens = self._tensor([token for row in rows for token in row.targets])
        log_probs = token_log_probs(output.logits[predicting], tokens, temperature)
        return TokenOutputs(log_probs, output.hidden_states[-1][predicting])

    @torch.no_grad()
    def _try_sharing(self) -> bool:
        """Share prompts only if, on a small batch, that gives what the model gives by itself."""
        config = self.inner.config.get_text_config()
        is_local = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
        kinds = set(getattr(config, "layer_types", None) or ["local" if is_local else "full_attention"])
        if kinds != {"full_attention"} or not self.inner.is_backend_compatible():
            return False
        rows = [Row([1, 2, 3], [3, 0, 2]), Row([1, 2, 3], [1, 0]), Row([3], [2, 1])]
        expected = self._pass(self._read_plain, rows, 1.0)
        original = self.inner.config._attn_implementation
        try:
            if not self._pass(self._head_gives_logits):
                return False
            self.inner.set_attn_implementation(attention.NAME)
            pairs = zip(self._pass(self._read_shared, rows, 1.0), expected, strict=True)
            agrees = all(self._is_close(got, right) for got, right in pairs)
            decoder = attention.Decoder([(1, [0])], 1, self.device)
            self._pass(self.run, self._tensor([[1]]), self._tensor([[0]]), decoder)
        except Exception:  # Whatever an unknown architecture makes of the plan, the plain path still works.
            agrees = False
        if not agrees:
            self.inner.set_attn_implementation(original)
        return agrees

    def _head_gives_logits(self) -> bool:
        """Whether the model does nothing around its head. A cap only shows on large logits, so they grow."""
        inputs = {"input_ids": self._tensor([[1, 2, 3]]), "use_cache": False}
        with self.head.register_forward_hook(lambda _, __, logits: logits * 1024):
            direct = self.head(self.inner.base_model(**inputs).last_hidden_state)
            return torch.equal(direct.float(), self.inner(**inputs).logits.float())

    @torch.no_grad()
    def _try_left_padding(self) -> bool:
        """Whether a row is the same after masked padding. A recurrent layer may read it all the same."""
        if "position_ids" not in inspect.signature(self.inner.forward).parameters:
            return False

        def logits(padding: Tokens) -> Tensor:
            mask = self._tensor([[0] * len(padding) + [1, 1]])
            tokens, positions = self._tensor([[*padding, 3, 2]]), (mask.cumsum(1) - 1).clamp(min=0)
            output = self.inner(tokens, attention_mask=mask, position_ids=positions, use_cache=False)
            return output.logits[0, -2:].float()

        padded = logits([0, 0, 0])
        # No tolerance in the first: what the padding holds must not count at all.
        return torch.equal(padded, logits([1, 2, 3])) and self._is_close(padded, logits([]))

    def _is_close(self, got: Tensor, right: Tensor) -> bool:
        tolerance = 1e-3 if self.inner.dtype == torch.float32 else 5e-2
        return bool((got - right).norm() <= tolerance * right.norm())

    def _checkpoint_layers(self) -> None:
        """transformers' own switch works only in training mode, which would bring dropout back."""
        layers = [module for module in self.inner.modules() if isinstance(module, GradientCheckpointingLayer)]
        if not layers:
            raise InputError(f"{type(self.inner).__name__} does not support model.gradient_checkpointing.")
        for layer in layers:
            layer.forward = partial(self._checkpointed, layer.forward)

    def _checkpointed(self, function: Any, *arguments: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return function(*arguments, **options)

        def contexts() -> tuple[Any, Any]:
            return nullcontext(), self.precision()  # The second time must compute just as the first did.

        return checkpoint(partial(function, **options), *arguments, use_reentrant=False, context_fn=contexts)

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)
