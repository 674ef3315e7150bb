"""What a source of completions has to offer."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from corral.core.protocols import Metrics
from corral.language.data.prompts import Tokens


class Request(NamedTuple):
    prompt: Tokens
    seed: int
    """Decides the sample, whichever batch or rank it lands in."""
    limit: int
    """The most new tokens."""
    history: Sequence[int] = ()
    """The earlier turns. They stand apart from the prompt, which other requests may share."""


class Sample(NamedTuple):
    tokens: Tokens
    """With the end token, if it reached one."""
    log_probs: list[float]
    """Of each, in the distribution that it was drawn from. A greedy sample's are at temperature 1."""


class Generator(Protocol):
    def with_current_weights(self) -> AbstractContextManager[Metrics]:
        """`generate` works within this, which all ranks enter together. It gives what there is to log."""

    def generate(self, requests: Sequence[Request], temperature: float) -> list[Sample]: ...

    def close(self) -> None: ...
