"""Adam with gradient clipping, and target networks, over flat vectors that both engines share."""

import copy
import math
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from corral.core.errors import InputError
from corral.core.protocols import State
from corral.fused import adam
from corral.fused.adam import BETA1, BETA2, COUNT, EPSILON, LR, MAX_NORM, NORM
from corral.fused.native import aligned_zeros
from corral.fused.tasks import Task, in_order

_FLOATS_PER_CACHE_LINE = 16


class Piece(NamedTuple):
    """A stretch of an optimiser's vectors, which a thread can measure and step by itself."""

    span: slice
    measure: Task
    step: Task


class FlatAdam:
    """Moves a module's parameters and gradients into flat vectors, and leaves the module views of them.

    A step is then a few operations on whole vectors in torch, or one kernel.
    """

    def __init__(
        self, module: nn.Module, epsilon: float, max_norm: float | None, is_fused: bool = False
    ) -> None:
        """`is_fused` allows a kernel for the step, if the module is on the CPU."""
        self.numbers = aligned_zeros((adam.NUMBERS,), np.float64)
        """Its count of steps and its settings, where compiled code finds them."""
        self.numbers[[EPSILON, MAX_NORM]] = epsilon, math.inf if max_norm is None else max_norm
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        padded = (p.numel() + -p.numel() % _FLOATS_PER_CACHE_LINE for p in trained)
        *starts, size = accumulate(padded, initial=0)
        self.state = torch.zeros(4, size, device=trained[0].device)
        self.parameters, self.gradients, self._means, self._squares = self.state
        self._views: dict[Tensor, Tensor] = {}
        for parameter, start in zip(trained, starts, strict=True):
            span = slice(start, start + parameter.numel())
            layout = parameter.shape, torch.empty_like(parameter).stride()  # Channels-last stays so.
            parameter.data = self.parameters[span].as_strided(*layout).copy_(parameter.data)
            self._views[parameter] = self.gradients[span].as_strided(*layout)
        self.clear_gradients()
        self.is_fused = is_fused and self.state.is_cpu
        if self.is_fused:
            self.cut_at()

    def cut_at(self, *offsets: int) -> None:
        """Make the tasks of a step: measure each of the `pieces`, `plan`, and then step each."""
        spans = [slice(*ends) for ends in pairwise([0, *offsets, len(self.parameters)])]
        squares, self.pieces = aligned_zeros((len(spans), _FLOATS_PER_CACHE_LINE)), []
        for span, square in zip(spans, squares, strict=True):
            measure = adam.measure.bind(self.gradients.numpy()[span], square)
            step = adam.step.bind(*self.state.numpy()[:, span], self.numbers)
            self.pieces.append(Piece(span, measure, step))
        self.plan = adam.plan.bind(squares, self.numbers)
        _, measures, steps = zip(*self.pieces, strict=True)
        self._step_task = in_order(*measures, self.plan, *steps)

    @property
    def count(self) -> int:
        return int(self.numbers[COUNT])

    def clear_gradients(self) -> None:
        """Also points each parameter's `grad` at the flat vector again, in case `zero_grad` dropped it."""
        self.gradients.zero_()
        for parameter, view in self._views.items():
            if parameter.grad is not view:
                parameter.grad = view
        self.stop_frozen()

    def stop_frozen(self) -> None:
        """A parameter that was frozen during the run has no gradient, but momentum would still move it."""
        for parameter in self._views:
            if not parameter.requires_grad:
                start = parameter.storage_offset()
                self._means[start : start + parameter.numel()] = 0

    def check_covers(self, module: nn.Module) -> None:
        if not all(parameter in self._views for parameter in module.parameters() if parameter.requires_grad):
            raise InputError(
                "The network has gained parameters that would not train. Define them in model.network."
            )

    def mirror(self, module: nn.Module, vector: Tensor) -> Any:
        """A copy of `module` that takes no gradient, and whose trained parameters are views of `vector`."""
        shared: dict[int, Any] = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
        for parameter in self._views:
            view = vector.as_strided(parameter.shape, parameter.stride(), parameter.storage_offset())
            # Through `data`, or autograd would take clearing the gradients for a change to these weights.
            shared[id(parameter)] = nn.Parameter(view.data, requires_grad=False)
        return copy.deepcopy(module, shared)

    def step(self, lr: float) -> float:
        """Return the gradient's norm before clipping, and take a step if that is finite."""
        return self._fused_step(lr) if self.is_fused else self._torch_step(lr)

    def _fused_step(self, lr: float) -> float:
        self.numbers[LR] = lr
        self._step_task()
        return float(self.numbers[NORM])

    def _torch_step(self, lr: float) -> float:
        norm = self.gradients.norm().item()
        if not math.isfinite(norm):
            return norm
        self.numbers[COUNT] += 1
        epsilon, max_norm = self.numbers[[EPSILON, MAX_NORM]].tolist()
        gradients = self.gradients * min(max_norm / (norm + 1e-6), 1.0)
        self._means.lerp_(gradients, 1 - BETA1)
        self._squares.mul_(BETA2).addcmul_(gradients, gradients, value=1 - BETA2)
        correction = math.sqrt(1 - BETA2**self.count)
        size = lr * correction / (1 - BETA1**self.count)
        denominators = self._squares.sqrt().add_(epsilon * correction)
        self.parameters.addcdiv_(self._means, denominators, value=-size)
        return norm

    def state_dict(self) -> State:
        return {"count": self.count, "means": self._means.clone(), "squares": self._squares.clone()}

    def load_state_dict(self, state: State) -> None:
        self.numbers[COUNT] = state["count"]
        self._means.copy_(state["means"])
        self._squares.copy_(state["squares"])


class TargetNetwork:
    """A copy of a network that follows it slowly, so that the targets of a loss stay steady."""

    def __init__(self, network: nn.Module, optimizer: FlatAdam) -> None:
        self._optimizer = optimizer
        self.parameters = optimizer.parameters.clone()
        self.network = optimizer.mirror(network, self.parameters)
        self.move(1)  # This changes nothing, and compiles the kernel before training is timed.

    def move(self, tau: float) -> None:
        """Go the share `tau` of the way to the learned weights."""
        if self._optimizer.is_fused:  # Torch's threads would compete with those of the kernels' BLAS.
            self.move_task(tau)()
        else:
            self.parameters.lerp_(self._optimizer.parameters, tau)

    def move_task(self, tau: float, span: slice = slice(None)) -> Task:
        target, source = self.parameters.numpy()[span], self._optimizer.parameters.numpy()[span]
        return adam.blend.bind(target, 1.0 - tau, source, float(tau))
