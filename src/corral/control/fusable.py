"""An off-policy algorithm whose MLPs can run on the fused engine."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy import ndarray
from torch import Tensor, nn

from corral.control.engines import edit_of, kernel_mismatch, why_not_fused
from corral.control.envs import EnvBatch
from corral.control.off_policy import Gradient, OffPolicy
from corral.control.replay import Transitions
from corral.core.log import log


class Fusable(OffPolicy):
    _kernel_loss: ClassVar[Callable[..., Any]]
    """The one loss that the algorithm's kernel stands for."""
    _is_probing = False
    """Whether a gradient is computed only to compile or check the kernel, and so should have every term."""

    @abstractmethod
    def _torch_gradient(self, arrays: Transitions[ndarray]) -> Gradient: ...

    @abstractmethod
    def _fused_gradient(self, batch: Transitions[ndarray]) -> Gradient: ...

    @abstractmethod
    def _prepare_kernels(self) -> None:
        """Find where the layers lie."""

    def _choose_engine(self, envs: EnvBatch, *others: nn.Module) -> None:
        """`others` are the networks that the kernel trains beside the policy's."""
        self._kernel_networks = nn.ModuleList([self.policy.network, *others])
        if reason := why_not_fused(self.config, self._kernel_networks) or self._edit():
            log.info(f"Engine: torch on {self._device} ({reason})")
            return
        log.info("Engine: fused")
        self.engine, self._is_kernel_checked = "fused", False
        self._prepare_kernels()
        self._follow_schedules()
        # Calls on no rows, so that compiling is not counted as training time.
        observations, masks, weights = envs.observations[:0], envs.masks[:0], np.zeros(0, np.float32)
        actions, rewards = (
            weights.reshape(0, self._action_width),
            envs.no_step().rewards[:0].astype(np.float32),
        )
        self._explore(observations, masks, is_warm_up=False)
        self._probe(
            self._fused_gradient,
            Transitions(observations, masks, actions, rewards, rewards, observations, masks, weights),
        )

    def _gradient(self, batch: Transitions[ndarray]) -> Gradient:
        batch = self._prepared(batch)
        if self.engine == "fused" and not self._is_kernel_checked:
            self._check_kernel(batch)
        return self._fused_gradient(batch) if self.engine == "fused" else self._torch_gradient(batch)

    def _prepared(self, batch: Transitions[ndarray]) -> Transitions[ndarray]:
        normalize, masks = self.policy.reader.normalize, batch.next_masks
        return batch._replace(
            observations=normalize(batch.observations),
            next_observations=normalize(batch.next_observations),
            # A final state may allow nothing, and still count after a time limit.
            next_masks=masks | ~masks.any(axis=1, keepdims=True) if masks.size else masks,
        )

    def _tensors(self, batch: Transitions[ndarray]) -> Transitions[Tensor]:
        inputs = self.policy.reader.inputs
        return Transitions._make(
            (inputs if "observations" in name else self._tensor)(array)
            for name, array in batch._asdict().items()
        )

    def _check_kernel(self, batch: Transitions[ndarray]) -> None:
        """Once, to catch an edit to the loss's source. Jitter brings in uneven weights and large errors."""
        self._is_kernel_checked = True
        rng = np.random.default_rng(0)
        rewards, weights = (rng.random(own.shape, np.float32) for own in (batch.rewards, batch.weights))
        probe = batch._replace(rewards=4 * rewards - 2, weights=weights)
        reference, fused = (
            partial(self._probe, way, probe) for way in (self._torch_gradient, self._fused_gradient)
        )
        for trainee in self._trainees.values():
            self._leave_fused_if(kernel_mismatch(trainee.optimizer, trainee.network, reference, fused))

    def _probe(
        self, gradient: Callable[[Transitions[ndarray]], Gradient], batch: Transitions[ndarray]
    ) -> None:
        """Leaves the random stream where it was, so that each probe sees the same draws."""
        draws, self._is_probing = self.rng.bit_generator.state, True
        gradient(batch)
        self.rng.bit_generator.state, self._is_probing = draws, False

    def _edit(self) -> str | None:
        return edit_of(self, type(self)._kernel_loss, self._kernel_networks)

    def _review(self) -> None:
        super()._review()
        self._leave_fused_if(self._edit())

    def _leave_fused_if(self, reason: str | None) -> None:
        if reason and self.engine == "fused":
            log.warning(f"Engine: torch from here on ({reason})")
            self.engine = "torch"
