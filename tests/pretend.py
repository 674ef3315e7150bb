"""A pretend accelerator, whose tensors really lie on the CPU.

It holds code to the rules that a real one has and a CPU lacks. It says nothing of speed, memory or kernels.
"""

import weakref
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from corral.runtime import hardware

# These only ask about a tensor, or are called by this file.
PASSED_ON = {
    "__set__",
    "backward",
    "untyped_storage",
    "_has_compatible_shallow_copy_type",
    "_parse_to",
    "device",
}


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


class Accelerator(TorchFunctionMode):
    """A tensor is on the device if its storage is, so views follow their base."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.device = kind, torch.device(kind, 0)
        self.storages = weakref.WeakSet()
        self.operations = 0

    def holds(self, tensor):
        return tensor.untyped_storage() in self.storages

    def place(self, result):
        for tensor in tensors_in(result):
            if self.kind == "mps" and tensor.dtype == torch.float64:
                raise TypeError("MPS has no float64.")
            self.storages.add(tensor.untyped_storage())
        return result

    def send(self, tensor, device):
        """As `tensor.to(device)`: a copy, unless it is there already."""
        is_wanted = torch.device(device).type != "cpu"
        moved = tensor if self.holds(tensor) == is_wanted else tensor.clone()
        return self.place(moved) if is_wanted else moved

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        if name in PASSED_ON:
            return function(*arguments, **options)
        if name == "__get__":
            return self.attribute(function, *arguments)
        if name in ("to", "cpu"):
            return self.convert(name, *arguments, **options)
        if (device := options.get("device")) is not None and str(device) != "meta":
            return self.send(function(*arguments, **options | {"device": "cpu"}), device)
        if not any(map(self.holds, tensors_in(arguments, options))):
            return function(*arguments, **options)
        return self.compute(name, function, arguments, options)

    def attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if not self.holds(tensor):
            return getter(tensor)
        answers = {"device": self.device, "is_cpu": False}
        return answers[name] if name in answers else self.place(getter(tensor))

    def convert(self, name, tensor, *arguments, **options):
        device = "cpu" if name == "cpu" else options.get("device")
        dtype = options.get("dtype")
        for argument in arguments:
            if isinstance(argument, Tensor):
                device, dtype = self.device if self.holds(argument) else "cpu", argument.dtype
            elif isinstance(argument, torch.dtype):
                dtype = argument
            elif isinstance(argument, str | torch.device):
                device = argument
        device = device or (self.device if self.holds(tensor) else "cpu")
        kept = {key: options[key] for key in ("copy", "memory_format") if key in options}
        return self.send(tensor.to(dtype or tensor.dtype, **kept), device)

    def compute(self, name, function, arguments, options):
        self.operations += 1
        if name in ("numpy", "__array__"):
            raise TypeError(f"A tensor on {self.device} cannot become a NumPy array.")
        if name == "copy_":
            return function(*arguments, **options)
        if not all(
            self.holds(tensor) or not tensor.ndim for tensor in self.operands(name, arguments, options)
        ):
            raise RuntimeError(f"{name} got tensors on both {self.device} and the CPU.")
        result = function(*arguments, **options)
        if name == "_pack_padded_sequence":  # Its batch sizes stay on the CPU.
            return self.place(result[0]), result[1]
        if name == "lstm" and self.kind == "cuda" and result[0].requires_grad:
            is_packed = isinstance(arguments[1], Tensor)
            if not arguments[7 if is_packed else 6]:
                raise RuntimeError("cuDNN has no backward pass for an LSTM in eval mode.")
        return self.place(result)

    def operands(self, name, arguments, options):
        """Those that must share a device. Indices and lengths may be on the CPU."""
        if name in ("__getitem__", "_pack_padded_sequence", "__deepcopy__"):
            return arguments[:1]
        if name == "__setitem__":
            is_copy = not tensors_in(arguments[1]) and self.holds(arguments[0])
            return [] if is_copy else tensors_in(arguments[0], arguments[2])
        operands = tensors_in(arguments, options)
        return [tensor for tensor in operands if tensor.is_floating_point()] if name == "lstm" else operands


@contextmanager
def accelerator(kind):
    """Only Corral's choice of a device is told that there is one. Torch's own CUDA code stays unused."""
    mode = Accelerator(kind)

    class Backend:
        def __init__(self, name):
            self.is_available, self.device_count = lambda: name == kind, lambda: int(name == kind)

    class Torch:
        cuda, mps = Backend("cuda"), Backend("mps")

        def __getattr__(self, name):
            return getattr(torch, name)

    with patch.object(hardware, "torch", Torch()), patch("torch.cuda._lazy_init"), mode:
        yield mode
