"""CUDA graphs, which launch all of a function's kernels at once."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_WARM_UP_CALLS = 3
_MOST_SHAPES = 4


class _Capture(NamedTuple):
    inputs: list[Tensor]
    graph: torch.cuda.CUDAGraph
    outputs: Any


class Graphed:
    """Replays `function`, which must never wait for the host, and must come to the same if it runs again.

    A graph holds its inputs' shapes and the Python numbers that were read as it was captured. So there is one
    for each shape, and all are captured anew when `settings` gives something else.
    """

    def __init__(self, function: Callable[..., Any], settings: Callable[[], Any] = tuple) -> None:
        self._function, self._settings = function, settings
        self._captured_with: Any = None
        self._captures: dict[tuple[torch.Size, ...], _Capture] = {}

    def __call__(self, *inputs: Tensor) -> Any:
        settings, shapes = self._settings(), tuple(tensor.shape for tensor in inputs)
        if settings != self._captured_with or len(self._captures) > _MOST_SHAPES:
            self._captured_with, self._captures = settings, {}
        with torch.cuda.device(inputs[0].device):
            if shapes not in self._captures:
                self._captures[shapes] = self._capture([tensor.clone() for tensor in inputs])
            capture = self._captures[shapes]
            for own, given in zip(capture.inputs, inputs, strict=True):
                own.copy_(given)
            capture.graph.replay()
        return copy.deepcopy(capture.outputs)  # The next replay writes over them.

    def _capture(self, inputs: list[Tensor]) -> _Capture:
        # Libraries set up their workspaces on first use, which cannot happen during a capture.
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_CALLS):
                self._function(*inputs)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, stream=side):
            outputs = self._function(*inputs)
        return _Capture(inputs, graph, outputs)
