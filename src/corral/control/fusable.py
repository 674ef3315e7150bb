"""An off-policy algorithm for one agent, whose MLPs can run on the fused engine."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy import ndarray
from torch import Tensor, nn

from corral.control.engines import edit_of, kernel_mismatch, why_not_fused
from corral.control.envs import Envs
from corral.control.off_policy import Gradient, OffPolicy
from corral.control.replay import Transitions
from corral.core.log import log


class Fusable(OffPolicy):
    _kernel_loss: ClassVar[Callable[..., Any]]
    """The one loss that the algorithm's kernel stands for."""

    @abstractmethod
    def _torch_gradient(self, batch: Transitions[Tensor]) -> Gradient: ...

    @abstractmethod
    def _fused_gradient(self, batch: Transitions[ndarray]) -> Gradient: ...

    @abstractmethod
    def _prepare_kernels(self) -> None:
        """Find where the layers lie."""

    def _choose_engine(self, envs: Envs, *others: nn.Module) -> None:
        """`others` are the networks that the kernel trains beside the policy's."""
        self._kernel_networks = nn.ModuleList([self.policy.network, *others])
        if reason := why_not_fused(self.config, self.policy) or self._edit():
            log.info(f"Engine: torch on {self.policy.network.device} ({reason})")
            return
        log.info("Engine: fused")
        self.engine, self._is_kernel_checked = "fused", False
        self._prepare_kernels()
        self._follow_schedules()
        # Calls on no rows, so that compiling is not counted as training time.
        observations, masks, column = envs.observations[:0], envs.masks[:0], np.zeros(0, np.float32)
        actions = column.reshape(0, self._action_width)
        self._explore(observations, masks, is_warm_up=False)
        self._fused_gradient(
            Transitions(observations, masks, actions, column, column, observations, masks, column)
        )

    def _gradient(self, batch: Transitions[ndarray]) -> Gradient:
        if self.policy.normalizer:
            normalize = self.policy.reader.normalize
            batch = batch._replace(
                observations=normalize(batch.observations),
                next_observations=normalize(batch.next_observations),
            )
        masks = batch.next_masks
        if masks.size:  # A final state may allow nothing, and still count after a time limit.
            batch = batch._replace(next_masks=masks | ~masks.any(axis=1, keepdims=True))
        if self.engine == "fused" and not self._is_kernel_checked:
            self._check_kernel(batch)
        return (
            self._fused_gradient(batch)
            if self.engine == "fused"
            else self._torch_gradient(self._tensors(batch))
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
        jitter = np.random.default_rng(0).random((2, len(batch.weights)), np.float32)
        probe, draws = (
            batch._replace(rewards=4 * jitter[0] - 2, weights=jitter[1]),
            self.rng.bit_generator.state,
        )

        def on_the_same_draws(gradient: Callable[[Any], Gradient], rows: Any) -> None:
            gradient(rows)
            self.rng.bit_generator.state = draws

        reference = partial(on_the_same_draws, self._torch_gradient, self._tensors(probe))
        fused = partial(on_the_same_draws, self._fused_gradient, probe)
        for trainee in self._trainees.values():
            self._leave_fused_if(kernel_mismatch(trainee.optimizer, trainee.network, reference, fused))

    def _edit(self) -> str | None:
        return edit_of(self, type(self)._kernel_loss, self._kernel_networks)

    def _review(self) -> None:
        super()._review()
        self._leave_fused_if(self._edit())

    def _leave_fused_if(self, reason: str | None) -> None:
        if reason and self.engine == "fused":
            log.warning(f"Engine: torch from here on ({reason})")
            self.engine = "torch"
