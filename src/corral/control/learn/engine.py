"""The two engines that run an actor-critic. Both take NumPy arrays, and give the same results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from corral.control.config import ControlConfig
from corral.control.learn.optimizer import FlatAdam
from corral.control.networks.graphs import Graphed
from corral.control.networks.mlp import MLP, ActorCritic
from corral.control.networks.vision import Vision
from corral.control.policies.base import ActorCriticPolicy
from corral.core.errors import InputError
from corral.core.log import log
from corral.functional.arrays import Array, like
from corral.functional.returns import generalized_advantages
from corral.fused import actor_critic, mlp, returns
from corral.runtime.hardware import choose_device

# Below this many multiplications in a minibatch's forward pass, a second thread saves little or nothing.
_WORK_FOR_THREADS = 30_000_000


class TorchEngine:
    """The reference: any module, on any device. Given tensors, it returns tensors."""

    def __init__(self, policy: ActorCriticPolicy, use_graphs: bool) -> None:
        self.network = policy.network
        self.device = policy.network.device
        self._inputs = policy.reader.inputs
        self._sample = Graphed(self.sample) if use_graphs else self.sample

    def tensor(self, array: ndarray | Tensor) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    def act(self, observations: Array, masks: Array, noise: Array, memory: Array) -> tuple[Array, ...]:
        """Sampled actions, their log-probabilities, the values of the observations, and the next memory."""
        results = self._sample(self._inputs(observations), *map(self.tensor, (masks, noise, memory)))
        return tuple(like(observations, result) for result in results)

    @torch.no_grad()
    def sample(self, inputs: Tensor, masks: Tensor, noise: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
        features, next_memory = self.network.features(inputs, memory)
        distribution = self.network.distribution(features, masks)
        actions = distribution.sample(noise)
        return actions, distribution.log_prob(actions), self.network.values(features), next_memory

    @torch.no_grad()
    def values(self, observations: Array, memory: Array) -> Array:
        features, _ = self.network.features(self._inputs(observations), self.tensor(memory))
        return like(observations, self.network.values(features))

    def advantages(self, arrays: Sequence[Any], *settings: Any) -> Any:
        """See `functional.returns.generalized_advantages`."""
        rewards, values, next_values, terminated, ended = map(torch.as_tensor, arrays)
        advantages = generalized_advantages(
            rewards.float(), values, next_values, terminated, ended, *settings
        )
        return like(arrays[0], advantages)


class FusedEngine:
    """Kernels over the memory of the same network and optimiser, for MLPs on a CPU."""

    def __init__(self, network: ActorCritic, optimizer: FlatAdam) -> None:
        assert isinstance(network.actor, MLP) and isinstance(network.critic, MLP)
        assert network.log_std.grad is not None
        self.network = actor_critic.Network(
            parameters=optimizer.parameters.numpy(),
            gradients=optimizer.gradients.numpy(),
            actor=layer_table(network.actor),
            critic=layer_table(network.critic),
            relu=network.actor.relu,
            sizes=np.array(network.sizes, np.int64),
            log_std=network.log_std.detach().numpy(),
            log_std_gradient=network.log_std.grad.numpy(),
        )
        self._compile()

    def act(
        self, observations: ndarray, masks: ndarray, noise: ndarray, memory: ndarray
    ) -> tuple[ndarray, ...]:
        return *actor_critic.act(self.network, observations, masks, noise), memory

    def values(self, observations: ndarray, memory: ndarray) -> ndarray:
        network = self.network
        return mlp.forward(network.parameters, network.critic, network.relu, observations)[-1][:, 0]

    def advantages(self, arrays: Sequence[Any], *settings: Any) -> Any:
        return returns.generalized_advantages(arrays[0].astype(np.float32), *arrays[1:], *settings)

    def _compile(self) -> None:
        """Call each kernel on no data, so that compiling is not counted as training time."""
        floats, flags = np.zeros((0, 0), np.float32), np.zeros((0, 0), bool)
        observations = np.zeros((0, self.network.actor[0, 2]), np.float32)
        self.act(observations, flags, floats, floats)
        self.values(observations, floats)
        self.advantages((floats, floats, floats, flags, flags), 1.0, 1.0, False)


Engine = TorchEngine | FusedEngine


def control_device(config: ControlConfig, network: nn.Module) -> torch.device:
    """An MLP stays on the CPU unless asked: at its usual size, a GPU's launches cost more than its maths."""
    is_small = config.model.network is None and not _convolution_work(network)
    return choose_device("cpu" if config.device == "auto" and is_small else config.device)


def _why_not_fused(config: ControlConfig, network: nn.Module) -> str | None:
    if config.engine == "torch":
        return "engine=torch"
    has_images = any(isinstance(part, Vision) and part.has_images for part in network.modules())
    if has_images and config.engine == "fused":
        raise InputError("engine=fused reads no images, and this env gives some. Use engine=auto.")
    reasons = {
        "model.network is not the built-in MLP": config.model.network is not None,
        "the env gives images": has_images,
        "the model has an LSTM": any(isinstance(part, nn.LSTM) for part in network.modules()),
        "the fused engine runs only on a CPU": not next(network.parameters()).is_cpu,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class EngineChoice:
    """The fused engine, for only as long as an algorithm's kernel gives the gradient of its `loss`."""

    def __init__(self, algorithm: Any, networks: nn.Module, other_reason: str | None = None) -> None:
        self._algorithm, self._networks, self._is_checked = algorithm, networks, False
        reason = _why_not_fused(algorithm.config, networks) or self.edit() or other_reason
        self.is_fused = not reason
        device = next(networks.parameters()).device
        if algorithm.config.engine != "torch" or device.type != "cpu":  # Otherwise it is what was asked for.
            log.info(f"Engine: torch on {device} ({reason})" if reason else "Engine: fused")

    @property
    def name(self) -> str:
        return "fused" if self.is_fused else "torch"

    def edit(self) -> str | None:
        """A change to the algorithm that its kernel would ignore."""
        if not self._algorithm._has_built_in_loss():
            return f"{type(self._algorithm).__name__} overrides the loss"
        is_all_trained = all(parameter.requires_grad for parameter in self._networks.parameters())
        return None if is_all_trained else "some parameters are frozen"

    def review(self) -> None:
        self._leave_if(self.edit() if self.is_fused else None)

    def check_once(self, mismatch: Callable[[], str | None]) -> None:
        """`mismatch` computes a gradient in both engines, to catch an edit to the loss's source."""
        if self.is_fused and not self._is_checked:
            self._is_checked = True
            self._leave_if(mismatch())

    def _leave_if(self, reason: str | None) -> None:
        if reason:
            log.warning(f"Engine: torch from here on ({reason})")
            self.is_fused = False


def thread_count(config: ControlConfig, network: nn.Module, batch_size: int) -> int | None:
    """A fixed rule, because a timed choice could change the rounding, and so the result, of one seed."""
    work = sum(parameter.numel() for parameter in network.parameters()) + _convolution_work(network)
    is_small = batch_size * work < _WORK_FOR_THREADS and config.model.network is None
    return config.threads or (1 if is_small else None)


def kernel_mismatch(
    optimizer: FlatAdam, module: nn.Module, reference: Callable[[], Any], fused: Callable[[], Any]
) -> str | None:
    """Compute one gradient both ways, and object unless they agree to float32 rounding in every layer."""
    reference()
    expected = optimizer.gradients.clone()
    fused()
    networks = [part for part in module.modules() if isinstance(part, MLP)]
    others = set(module.parameters()).difference(*(network.parameters() for network in networks))
    tolerances: list[tuple[list[Tensor], float]] = [([parameter], 1e-3) for parameter in others]
    for network in networks:
        *hidden, last = ([layer.weight, layer.bias] for layer in network.linears())
        # A ReLU unit within rounding of 0 may be on in one engine and off in the other.
        tolerances += [(last, 1e-3), *((layer, 5e-2 if network.relu else 1e-3) for layer in hidden)]
    for parameters, tolerance in tolerances:
        span = slice(parameters[0].storage_offset(), parameters[-1].storage_offset() + parameters[-1].numel())
        if (expected[span] - optimizer.gradients[span]).norm() > tolerance * expected[span].norm() + 1e-6:
            return "the fused kernel's gradient is not that of the loss"
    return None


def _convolution_work(network: nn.Module) -> int:
    return sum(part.multiplications for part in network.modules() if isinstance(part, Vision))


def layer_table(network: nn.Module) -> ndarray:
    assert isinstance(network, MLP)
    rows = [
        (layer.weight.storage_offset(), layer.bias.storage_offset(), layer.in_features, layer.out_features)
        for layer in network.linears()
    ]
    return np.array(rows, np.int64)
