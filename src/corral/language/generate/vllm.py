"""Generating on a vLLM server, which gets the trainer's weights and must then show that it uses them."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import torch
from torch import Tensor

from corral.core.errors import CorralError, InputError
from corral.core.log import log
from corral.core.protocols import Metrics
from corral.language.config.base import LanguageConfig
from corral.language.data.prompts import Tokens
from corral.language.generate.base import Request, Sample
from corral.language.generate.server import Server
from corral.language.model import loading
from corral.language.model.causal import LanguageModel
from corral.language.model.rows import Row
from corral.language.model.weights import trained_weights
from corral.runtime import ranks, shards
from corral.runtime.storage import files
from corral.runtime.storage.state import stream_tensors

_PROBE_ROWS, _PROBE_TOKENS = 4, 16
_CLEAR_CHANGE = 1e-3
"""A mean change of log-probability that rounding does not explain."""


class _Probe(NamedTuple):
    samples: list[Sample]
    own_log_probs: Tensor
    """The trainer's, of the same tokens."""


class VllmGenerator:
    def __init__(
        self,
        server: Server,
        model: LanguageModel,
        config: LanguageConfig,
        end_tokens: frozenset[int],
        prompt: Tokens,
        *,
        is_trained: bool,
    ) -> None:
        """Every sync is checked on completions of `prompt`.

        `is_trained` says that the weights already differ from those that the server started with.
        """
        self._server, self._model, self._config, self._end_tokens = server, model, config, end_tokens
        limit = min(_PROBE_TOKENS, config.longest_completion())
        self._probes = [Request(prompt, seed, limit) for seed in range(_PROBE_ROWS)]
        self._last_change: _Probe | None = None
        self._folder: Path | None = None
        if config.temperature != 1:
            ranks.on_leader(self._require_processed_log_probs)
        self._before_first_sync = self._probe() if is_trained else None

    @contextmanager
    def with_current_weights(self) -> Iterator[Metrics]:
        started = time.perf_counter()
        self._send_weights()
        yield {"sync_gap": self._verify(), "sync_seconds": time.perf_counter() - started}

    def generate(self, requests: Sequence[Request], temperature: float) -> list[Sample]:
        return self._server.complete(requests, temperature, self._end_tokens)

    def close(self) -> None:
        if ranks.is_leader():
            with suppress(CorralError):  # The server may be why the run ends.
                self._server.unload_adapter()
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _require_processed_log_probs(self) -> None:
        """With only the top token to choose from, its probability is 1, or 1 / n where n tie in 16 bits."""
        (sample,) = self._server.complete(self._probes[:1], 1.0, self._end_tokens, top_k=1)
        ties = torch.tensor(sample.log_probs).neg().exp()
        if (ties - ties.round()).abs().max() > 1e-4:
            raise InputError(
                f"{self._server.name} gives log-probabilities from before the temperature. "
                "Start it with --logprobs-mode processed_logprobs."
            )

    def _send_weights(self) -> None:
        former, self._folder = self._folder, ranks.on_leader(self._new_folder)
        folder, is_adapter = self._folder, bool(self._config.model.lora.rank)
        module, weights = self._model.module, trained_weights(self._model.module)
        if not is_adapter:
            # vLLM may keep a packed copy of a tied head, which it renews only if the head is in the file.
            every = module.named_parameters(remove_duplicate=False)
            weights |= {name: weight.detach().clone() for name, weight in every if name not in weights}
        try:
            if self._model.is_sharded and not is_adapter:
                shards.save_together(weights, partial(stream_tensors, path=folder / "model.safetensors"))
            else:
                whole = {name: shards.whole(weight) for name, weight in weights.items()}
                with files.writing(folder), loading.quietly():
                    ranks.on_leader(lambda: module.save_pretrained(folder, state_dict=whole))
            ranks.on_leader(lambda: _open_to_others(folder))
            if is_adapter:
                ranks.on_leader(lambda: self._server.load_adapter(folder))
                self._server.use_adapter(folder.name)
            else:
                ranks.on_leader(lambda: self._server.load_weights(folder))
        finally:
            if former and ranks.is_leader():
                shutil.rmtree(former, ignore_errors=True)

    def _new_folder(self) -> Path:
        parent = self._config.generation.folder
        with files.writing(Path(parent or "a temporary folder")):
            if parent:
                Path(parent).mkdir(parents=True, exist_ok=True)
            return Path(mkdtemp(prefix="corral-weights-", dir=parent))

    def _probe(self) -> list[Sample]:
        """One at a time, so that the same weights give the very same numbers."""
        return ranks.on_leader(
            lambda: [self.generate([probe], self._config.temperature)[0] for probe in self._probes]
        )

    def _verify(self) -> float:
        """The mean gap between the server's log-probabilities and the trainer's, on a few samples."""
        samples = self._probe()
        if max(token for sample in samples for token in sample.tokens) >= self._model.head.weight.shape[0]:
            raise CorralError(f"{self._server.name} has another vocabulary. Start it on model.name.")
        probe, last = _Probe(samples, self._own_log_probs(samples)), self._last_change
        theirs = torch.tensor([value for sample in samples for value in sample.log_probs])
        gap = (probe.own_log_probs - theirs).abs().mean().item()
        refuse_large_gap(gap, self._config)
        if last is None and samples == self._before_first_sync and gap > _CLEAR_CHANGE:
            log.warning(
                f"{self._server.name} answers just as before it got the weights, and {gap:.2g} a token away "
                "from the trainer. Unless it held them already, and rounds to 16 bits, the sync failed."
            )
        if last is None or samples != last.samples:
            self._last_change = probe
        elif (change := (probe.own_log_probs - last.own_log_probs).abs().mean().item()) > _CLEAR_CHANGE:
            raise CorralError(
                f"{self._server.name} took new weights without complaint, and still gives exactly the old "
                f"log-probabilities, while the trainer's have moved by {change:.2g}. Check that it sees "
                "generation.folder, and look in its log."
            )
        return gap

    @torch.no_grad()
    def _own_log_probs(self, samples: Sequence[Sample]) -> Tensor:
        def read(rows: Sequence[Row]) -> Tensor:
            return self._model.read(rows, self._config.temperature).log_probs.cpu()

        rows = [Row(self._probes[0].prompt, sample.tokens) for sample in samples]
        return torch.cat(self._model.each_micro_batch(read, rows, self._config.micro_batch_tokens))


def refuse_large_gap(gap: float, config: LanguageConfig) -> None:
    limit = config.generation.max_log_prob_gap
    if not gap <= limit:
        raise CorralError(
            f"The log-probabilities of the vLLM server at {config.generation.url} differ from the trainer's "
            f"by {gap:.2g} a token, more than generation.max_log_prob_gap={limit:g}: it does not hold the "
            "weights that train. Start it on model.name, in the same precision, and check that it sees "
            "generation.folder."
        )


def _open_to_others(folder: Path) -> None:
    """The server may run as another user, as in a container."""
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755 if path.is_dir() else 0o644)
