"""The HTTP calls of a vLLM server."""

import json
import math
from collections.abc import Collection, Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request as HttpRequest
from urllib.request import urlopen

from corral.core.errors import CorralError, InputError, describe
from corral.language.config.model import GenerationConfig
from corral.language.generate.base import Request, Sample
from corral.runtime.concurrency import Caller, run_all

_REQUESTS_AT_ONCE = 256

# Said outright, since the server takes its defaults from the model's generation_config.json.
_UNSHAPED = {
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "watermarking": False,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_NEEDS = {
    "/collective_rpc": "VLLM_SERVER_DEV_MODE=1",
    "/reset_prefix_cache": "VLLM_SERVER_DEV_MODE=1",
    "/v1/load_lora_adapter": "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora",
}


class Server:
    def __init__(self, config: GenerationConfig) -> None:
        self.name = f"The vLLM server at {config.url}"
        self._url, self._timeout = config.url, config.timeout_seconds
        self._caller = Caller(_REQUESTS_AT_ONCE, config.timeout_seconds)
        try:
            models = json.loads(self._ask("/v1/models"))["data"]
            self._model = next(model["id"] for model in models if not model.get("parent"))
        except CorralError as error:
            raise InputError(f"{error} Start it, or set generation.backend=local.") from error
        except (ValueError, LookupError, TypeError, AttributeError, StopIteration) as error:
            raise InputError(f"generation.url: what answers at {self._url} is no vLLM server.") from error
        self._adapter: str | None = None

    def complete(
        self, requests: Sequence[Request], temperature: float, ends: Collection[int], **settings: Any
    ) -> list[Sample]:
        shared = {
            **_UNSHAPED,
            "model": self._adapter or self._model,
            "temperature": temperature,
            "stop_token_ids": sorted(ends),
            "logprobs": 0,
            "return_token_ids": True,
            **settings,
        }

        async def one(request: Request) -> Sample:
            own = {"prompt": [*request.prompt, *request.history], "max_tokens": request.limit}
            answer = await self._asking("/v1/completions", {**shared, **own, "seed": request.seed})
            return self._sample(answer, request.limit, ends)

        return run_all(map(one, requests))

    def load_weights(self, folder: Path) -> None:
        self._ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        if b"false" in self._ask("/reset_prefix_cache", {}):
            raise CorralError(f"{self.name} kept its cache from the old weights. Is another client using it?")

    def load_adapter(self, folder: Path) -> None:
        """The folder's name must be new: the server caches by name."""
        self._ask("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
        self.unload_adapter()
        self.use_adapter(folder.name)

    def use_adapter(self, name: str) -> None:
        self._adapter = name

    def unload_adapter(self) -> None:
        name, self._adapter = self._adapter, None
        if name:
            self._ask("/v1/unload_lora_adapter", {"lora_name": name})

    def _sample(self, answer: bytes, limit: int, ends: Collection[int]) -> Sample:
        try:
            choice = json.loads(answer)["choices"][0]
            tokens = list(map(int, choice["token_ids"]))
            log_probs = list(map(float, choice["logprobs"]["token_logprobs"]))
        except (ValueError, LookupError, TypeError) as error:
            raise CorralError(
                f"{self.name} gave no token ids and log-probabilities: {answer[:200]!r}"
            ) from error
        if len(tokens) != len(log_probs) or not all(map(math.isfinite, log_probs)):
            raise CorralError(f"{self.name} did not give a finite log-probability for each token.")
        if not tokens or len(tokens) > limit or (len(tokens) < limit and tokens[-1] not in ends):
            raise CorralError(
                f"{self.name} stopped after {len(tokens):,} tokens, at neither an end token nor the limit "
                f"of {limit:,}. Start it with --generation-config vllm, and a --max-model-len that is enough."
            )
        return Sample(tokens, log_probs)

    def _ask(self, path: str, body: Any = None) -> bytes:
        return run_all([self._asking(path, body)])[0]

    async def _asking(self, path: str, body: Any) -> bytes:
        try:
            return await self._caller.call(self._send, path, body)
        except TimeoutError as error:
            raise CorralError(
                f"{self.name} gave no answer to {path} in {self._timeout:g} seconds. Start it again, or if "
                "it is only slow, raise generation.timeout_seconds."
            ) from error
        except (OSError, HTTPException) as error:
            raise CorralError(f"{self.name} does not answer ({describe(error)}).") from error

    def _send(self, path: str, body: Any) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = HttpRequest(f"{self._url}{path}", data, {"Content-Type": "application/json"})
        try:
            with urlopen(request, timeout=self._timeout + 1) as response:
                return response.read()
        except HTTPError as error:
            with error:
                cause = error.read(500).decode(errors="replace").strip()
            hint = f" Start it with {_NEEDS[path]}." if error.code == 404 and path in _NEEDS else ""
            raise CorralError(
                f"{self.name} refused {path} with status {error.code}: {cause}{hint}"
            ) from error
