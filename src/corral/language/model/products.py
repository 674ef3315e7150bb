"""The fastest way to a linear layer's float32 product on this CPU. Results differ only by rounding."""

import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_FEW_ROWS = range(4, 65)


@contextmanager
def fast_products(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Only within this, so that the model stays an ordinary one for peft, export and its users."""
    plain = [layer for layer in layers if type(layer) is nn.Linear]
    for layer in plain:
        layer.__class__ = _Linear
    try:
        yield
    finally:
        for layer in plain:
            layer.__class__ = nn.Linear


class _Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        if len(rows) in _FEW_ROWS and not torch.is_grad_enabled():
            # For a few rows, W x' reads the weights as they lie, and is up to twice as fast as x W'.
            outputs = _product(self.weight, rows).T.contiguous()
        elif len(rows) >= _FEW_ROWS.start and _mkl_is_slow():
            outputs = _Product.apply(rows, self.weight)
        else:
            return super().forward(inputs)
        outputs = outputs.view(*inputs.shape[:-1], -1)
        return outputs if self.bias is None else outputs + self.bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        needs_rows, needs_weight = context.needs_input_grad
        context.save_for_backward(rows if needs_weight else None, weight if needs_rows else None)
        return _product(rows, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = context.saved_tensors
        return (
            None if weight is None else _product(gradient, weight.T),
            None if rows is None else _product(gradient.T, rows.T),
        )


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`"""
    if not _has_onednn():
        return left.mm(right.T)
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


@cache
def _has_onednn() -> bool:
    return platform.machine() == "x86_64" and hasattr(torch.ops.mkldnn, "_linear_pointwise")


@cache
def _mkl_is_slow() -> bool:
    """torch's default, MKL, leaves the AVX-512 of an AMD CPU unused. On other CPUs it is the faster one."""
    about, has_avx512 = Path("/proc/cpuinfo"), torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _has_onednn() and has_avx512 and about.is_file() and b"AuthenticAMD" in about.read_bytes()
