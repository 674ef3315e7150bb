"""For code that serves NumPy arrays and tensors alike, and leaves each where it is."""

from typing import Any, TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

Array = TypeVar("Array", ndarray, Tensor)


def namespace(array: ndarray | Tensor) -> Any:
    return torch if isinstance(array, Tensor) else np


def on_host(values: ndarray | Tensor) -> ndarray:
    return values.cpu().numpy() if isinstance(values, Tensor) else values


def like(model: ndarray | Tensor, values: ndarray | Tensor) -> Any:
    """`values` as the same kind of array as `model`, on its device."""
    return torch.as_tensor(values, device=model.device) if isinstance(model, Tensor) else on_host(values)


def to_device(values: ndarray | Tensor, device: torch.device) -> Tensor:
    """MPS has no float64, so there that becomes float32."""
    tensor = torch.as_tensor(values)
    return (tensor.float() if device.type == "mps" and tensor.dtype == torch.float64 else tensor).to(device)
