"""From a loss and batches to new weights. This is the only code that chooses an engine."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from corral.control.batches import Minibatch, Minibatches, Rollout, RolloutBatch, Transitions
from corral.control.learn.engine import Gradient, gradients_agree, operation_table, why_not_fused
from corral.control.learn.optimizer import FlatAdam, TargetNetwork
from corral.control.learn.sharded import ShardedKernel
from corral.control.learn.updates import CompiledUpdates
from corral.control.networks.base import thread_count
from corral.control.networks.graphs import Graphed
from corral.control.networks.mlp import MLP
from corral.control.replay.buffer import ReplayBuffer
from corral.control.replay.sampling import Replay
from corral.core.errors import InputError
from corral.core.log import log
from corral.core.protocols import Metrics, State
from corral.functional.arrays import like, namespace, on_host
from corral.functional.returns import generalized_advantages
from corral.fused import returns as fused_returns
from corral.fused.mlp import FlatNetwork
from corral.runtime.hardware import limit_threads
from corral.runtime.parts import AlgorithmPart, Stopwatch
from corral.runtime.updates import LossTerms, UpdateLog, total_loss

_SCHEDULED_IN_LOSS = ("clip", "entropy_coef")  # A CUDA graph is captured anew when one of these changes.

Rates = float | dict[str, float]
"""One learning rate, or one for each network."""


class Objective(NamedTuple):
    """What an algorithm makes of a batch, in torch."""

    terms: LossTerms
    metrics: Mapping[str, Tensor] = {}
    """More to log: the mean of each."""
    errors: ndarray | Tensor | None = None
    """Of each transition, for prioritised replay."""


class Learner(AlgorithmPart):
    """Trains on torch, or through an algorithm's kernel for as long as that gives the gradient of `loss`."""

    def __init__(
        self,
        algorithm: Any,
        objective: Callable[[Any], Objective | LossTerms],
        networks: Mapping[str, nn.Module] | None = None,
        *,
        targets: Collection[str] = (),
        target_every: int = 1,
        delays: Mapping[str, int] | None = None,
        adam_epsilon: float = 1e-8,
        kernel: Callable[[Any, "Learner"], Any] | None = None,
        policy: Any = None,
    ) -> None:
        """Each of `networks` gets an Adam and a gradient clip of its own. By default there is the policy's.

        Those named in `targets` have a target network, which moves after every `target_every` updates.
        One named in `delays` steps only once in that many updates.
        `kernel` builds an object with a `gradient` like this one's, and the policy's methods for acting.
        `policy` is one role's, where the algorithm's is a team's.
        """
        super().__init__(algorithm)
        self._objective, self.policy = objective, policy or algorithm.policy
        self.networks: dict[str, Any] = dict(networks or {"policy": self.policy.network})
        if unknown := sorted({*targets, *(delays or ())} - set(networks or ())):
            raise InputError(f"targets and delays name {unknown}, which are not among the networks.")
        trained = {parameter for network in self.networks.values() for parameter in network.parameters()}
        if trained.isdisjoint(self.policy.network.parameters()):
            raise InputError("The policy would never learn. Add its network to the Learner's networks.")
        if self.config.engine == "fused" and not kernel:
            raise InputError(f"{type(algorithm).__name__} has no kernel for engine=fused. Use engine=auto.")
        self._modules = nn.ModuleList([self.policy.network, *self.networks.values()])
        self._modules.to(self.policy.preprocessor.device())
        may_fuse = self.config.engine != "torch" and not self.policy.takes_tensors
        self.optimizers: dict[str, FlatAdam] = {}
        self._copies: dict[str, TargetNetwork] = {}
        for name, network in self.networks.items():
            self.optimizers[name] = FlatAdam(network, adam_epsilon, self.config.max_grad_norm, may_fuse)
            if networks:  # Checkpoints hold a target for every named network, whether or not it moves.
                self._copies[name] = TargetNetwork(network, self.optimizers[name])
        self.targets = {name: self._copies[name].network for name in targets}
        self._target_every, self.delays = target_every, delays or {}
        self.weights = [optimizer.parameters for optimizer in self.optimizers.values()]
        """All that a replica needs to act as the policy does: parameters, frozen parameters and buffers."""
        tensors = self.policy.network.state_dict(keep_vars=True).values()
        self.weights += [tensor for tensor in tensors if not tensor.requires_grad]
        self.log = UpdateLog(algorithm)
        self._graphed = Graphed(
            lambda *columns: self._backward(RolloutBatch(*columns)),
            lambda: [getattr(algorithm, name, None) for name in _SCHEDULED_IN_LOSS],
        )
        self._is_checked = self._is_checking = False

        reason = why_not_fused(self.config, self._modules, self.policy.takes_tensors)
        reason = reason or (self._edit() if kernel else f"{type(algorithm).__name__} has no kernel")
        device = self.policy.preprocessor.device()
        is_first = self.policy is algorithm.policy or self.policy is algorithm.policy.roles[0]
        if is_first and (self.config.engine != "torch" or device.type != "cpu"):  # Or it is as was asked.
            log.info(f"Engine: torch on {device} ({reason})" if reason else "Engine: fused")
        self.kernel = kernel(algorithm, self) if kernel and not reason else None
        self.compiled: CompiledUpdates | None = None
        if isinstance(self.kernel, ShardedKernel):
            stepped = self.optimizers, {name: self._copies[name] for name in targets}
            self.compiled = CompiledUpdates(algorithm, self.kernel, self.log, *stepped, target_every)

    @property
    def engine(self) -> str:
        return "fused" if self.kernel else "torch"

    @property
    def actor(self) -> Any:
        """What acts in training: the policy, or the kernel, which has the same methods."""
        return self.kernel or self.policy

    @property
    def roles(self) -> list["Learner"]:
        """As a `TeamLearner` has them."""
        return [self]

    def frozen(self, name: str) -> Any:
        """A network on the same weights, which a gradient passes through without reaching them."""
        return self.optimizers[name].mirror(self.networks[name], self.optimizers[name].parameters)

    def flat(self, name: str, mlp: MLP) -> FlatNetwork:
        """For a kernel: an MLP that lies within the network `name`."""
        optimizer = self.optimizers[name]
        parameters, gradients = optimizer.parameters.numpy(), optimizer.gradients.numpy()
        target = self._copies[name].parameters.numpy() if self._copies else parameters
        return FlatNetwork(parameters, gradients, target, operation_table(mlp))

    def training(self, batch_size: int) -> AbstractContextManager[None]:
        """Wraps a step. It sets the threads, and notices any edit to the loss or the networks."""
        self.notice_edits()
        if self.compiled:  # Its own threads do the work, and those of BLAS would compete with them.
            return limit_threads(1)
        return limit_threads(thread_count(self.config, self._modules, batch_size))

    # Whole jobs

    def advantages(self, rollout: Rollout, gamma: float, gae_lambda: float) -> Any:
        """Generalised advantage estimates, shaped [time, envs]."""
        xp = namespace(rollout.rewards)
        rewards = xp.asarray(rollout.rewards, dtype=xp.float32)
        arrays = rewards, rollout.values, rollout.next_values, rollout.terminated, rollout.ended
        settings: Any = float(gamma), float(gae_lambda), self.config.finite_horizon_gae
        if self.kernel:
            return fused_returns.generalized_advantages(*arrays, *settings)
        tensors: Any = map(torch.as_tensor, arrays)
        return like(rewards, generalized_advantages(*tensors, *settings))

    def fit(self, minibatches: Iterable[Minibatch], lr: Rates, target_kl: float | None = None) -> Metrics:
        """Update on each minibatch in turn, until the metric `kl` of one is above `target_kl`."""
        self.log.clear()
        with self._clock:
            if not self._fit_compiled(minibatches, lr, target_kl):
                self._fit_in_python(minibatches, lr, target_kl)
        return {**self.log.batch_summary(), "engine": self.engine, "update_seconds": self._clock.lap()}

    def _fit_in_python(self, minibatches: Iterable[Minibatch], lr: Rates, target_kl: float | None) -> None:
        for minibatch in minibatches:
            metrics = self.gradient(minibatch).metrics
            self.log.add_gradient(metrics)
            if target_kl is not None and "kl" not in metrics:
                raise InputError("target_kl needs an objective that gives Objective(terms, {'kl': ...}).")
            if target_kl is not None and metrics["kl"] > target_kl:
                break
            self.step(lr)

    def _fit_compiled(self, minibatches: Iterable[Minibatch], lr: Rates, target_kl: float | None) -> bool:
        if not isinstance(minibatches, Minibatches) or minibatches.rest_of_epoch or not minibatches.count:
            return False
        batch, count = minibatches.batch, minibatches.count
        self._check_kernel(lambda: Minibatch(batch, np.arange(0, len(batch.returns), count)))
        if not self.compiled or isinstance(lr, dict):
            return False
        if target_kl is not None and "kl" not in self.compiled.kernel.metric_names:
            return False
        self.compiled.fit(minibatches, lr, target_kl)
        return True

    def fit_replay(self, replay: Replay, updates: int, lr: Rates) -> None:
        """Update on that many samples of `replay`. `replay_metrics` tells how it went."""
        algorithm, config = self._algorithm, self.config
        if not updates:
            return
        with self._clock:
            if not algorithm.updates:  # The policy may have come from another run.
                for target in self._copies.values():
                    target.move(1)
            beta = config.scheduled(config.replay.beta, algorithm.steps) if replay.is_prioritized else 1.0
            if not isinstance(lr, dict) and self.compiles_for(replay) and self.compiled:
                self.compiled.fit_replay(replay, updates, lr, beta)
                return
            for _ in range(updates):
                rows, batch = replay.sample(algorithm.rng, config.minibatch_size, beta)
                metrics, errors = self.gradient(batch.normalized(self.policy.preprocessor))
                self.log.add_gradient(metrics)
                self.step(lr)
                replay.prioritize(rows, errors)

    def compiles_for(self, replay: Replay) -> bool:
        """Whether `compiled` can make the updates on `replay`, which holds transitions."""

        def sample() -> Transitions:
            _, batch = replay.sample(np.random.default_rng(0), self.config.minibatch_size, 1.0)
            return batch.normalized(self.policy.preprocessor)

        self._check_kernel(sample)
        return bool(self.compiled) and type(replay) in (Replay, ReplayBuffer) and not replay.hindsight

    @contextmanager
    def timing_apart_from(self, collecting: Stopwatch) -> Iterator[None]:
        """Wraps a loop that collects too, and adds its time for that to `collecting`."""
        before = collecting.seconds
        with self._clock:
            yield
        self._clock.seconds -= collecting.seconds - before

    def replay_metrics(self) -> Metrics:
        """The metrics of the updates since the last call."""
        metrics = {"updates": self._algorithm.updates, **self.log.means_where_present()}
        self.log.clear()
        return {**metrics, "engine": self.engine, "update_seconds": self._clock.lap()}

    # One update

    def gradient(self, batch: Minibatch | Transitions) -> Gradient:
        """Leave the gradient of the loss in the parameters."""
        self._check_kernel(lambda: batch)
        return self.kernel.gradient(batch) if self.kernel else self.torch_gradient(batch)

    def step(self, lr: Rates) -> None:
        """Apply the gradient that is in the parameters, and move the targets if it is their turn."""
        rates = lr if isinstance(lr, dict) else dict.fromkeys(self.optimizers, lr)
        norms = [self.optimizers[name].step(rates[name]) for name in self.optimizers if self.is_due(name)]
        self.log.add_step(math.hypot(*norms))
        if self._algorithm.updates % self._target_every == 0:
            for name in self.targets:
                self._copies[name].move(self.config.tau)

    def is_due(self, name: str) -> bool:
        """Whether the next update steps that network."""
        # While a kernel is being checked, every network's gradient is compared.
        return self._is_checking or (self._algorithm.updates + 1) % self.delays.get(name, 1) == 0

    def torch_gradient(self, batch: Minibatch | Transitions) -> Gradient:
        tensors = batch.to_tensors(self.policy.preprocessor)
        # A graph would go on using the Python values that an overriding loss read when it was captured.
        is_graphed = isinstance(batch, Minibatch) and self.config.cuda_graphs and not self._edit()
        means, errors = self._graphed(*tensors) if is_graphed else self._backward(tensors)
        numbers = torch.stack(list(means.values())).tolist()  # So the host waits for the device only once.
        return Gradient(dict(zip(means, numbers, strict=True)), None if errors is None else on_host(errors))

    def _backward(self, batch: Any) -> tuple[dict[str, Tensor], ndarray | Tensor | None]:
        found = self._objective(batch)
        terms, metrics, errors = found if isinstance(found, Objective) else Objective(found)
        loss, means = total_loss(terms, Tensor.mean)
        for optimizer in self.optimizers.values():
            optimizer.clear_gradients()
        loss.backward()
        means |= {name: values.detach().float().mean() for name, values in metrics.items()}
        means = {name: mean.detach().to(loss.device) for name, mean in means.items()}
        return means, errors.detach() if isinstance(errors, Tensor) else errors

    # Staying true to the loss

    def notice_edits(self) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.check_covers(self.networks[name])
            optimizer.stop_frozen()
        if self.kernel and (reason := self._edit()):
            self._leave_kernel(reason)

    def _check_kernel(self, example: Callable[[], Minibatch | Transitions]) -> None:
        if self.kernel and not self._is_checked:
            self._is_checked = True
            if not self.kernel_agrees(example().jittered()):
                self._leave_kernel("the fused kernel's gradient is not that of the loss")

    def kernel_agrees(self, batch: Minibatch | Transitions) -> bool:
        """Compute one gradient on both engines. That catches an edit to the source of the built-in loss."""
        assert self.kernel
        generator, draws = self._algorithm.rng.bit_generator, self._algorithm.rng.bit_generator.state
        found = []
        self._is_checking = True
        for gradient in self.torch_gradient, self.kernel.gradient:
            gradient(batch)
            generator.state = draws  # Both see the same noise, and training goes on as if neither had run.
            found.append([optimizer.gradients.clone() for optimizer in self.optimizers.values()])
        self._is_checking = False
        return all(map(gradients_agree, self.networks.values(), *found))

    def _edit(self) -> str | None:
        """Why a kernel or a CUDA graph would not compute what the algorithm now says."""
        if not self._algorithm.has_built_in_loss():
            return f"{type(self._algorithm).__name__} overrides the loss"
        # A kernel does follow the freezing of a number that lies outside these, such as SAC's temperature.
        layers = [self.policy.network, *(part for part in self._modules.modules() if isinstance(part, MLP))]
        is_all_trained = all(parameter.requires_grad for part in layers for parameter in part.parameters())
        return None if is_all_trained else "some parameters are frozen"

    def _leave_kernel(self, reason: str) -> None:
        log.warning(f"Engine: torch from here on ({reason})")
        self.kernel = self.compiled = None

    # Saving

    def state_dict(self) -> State:
        if not self._copies:  # The policy saves its own weights.
            return {"optimizer": self.optimizers["policy"].state_dict()}
        saved = {}
        for name, target in self._copies.items():
            weights = {key: weight.clone() for key, weight in self.networks[name].state_dict().items()}
            optimizer = self.optimizers[name].state_dict()
            saved[name] = {"weights": weights, "target": target.parameters.clone(), "optimizer": optimizer}
        return {"trainees": saved}

    def load_state_dict(self, state: State) -> None:
        if not self._copies:
            self.optimizers["policy"].load_state_dict(state["optimizer"])
        for name, target in self._copies.items():
            saved = state["trainees"][name]
            self.networks[name].load_state_dict(saved["weights"])
            target.parameters.copy_(saved["target"])
            self.optimizers[name].load_state_dict(saved["optimizer"])

    def take_from_init(self, training: Callable[[], State]) -> None:
        """Take over the other networks too: new critics would lead a trained actor astray."""
        of_policy = set(self.policy.network.parameters())
        others = [name for name, own in self.networks.items() if not set(own.parameters()) <= of_policy]
        saved = training().get("trainees", {}) if others else {}
        for name in others:
            weights = saved.get(name, {}).get("weights", {})
            own = self.networks[name].state_dict(keep_vars=True)
            if {key: w.shape for key, w in weights.items()} != {key: w.shape for key, w in own.items()}:
                log.warning(f"init_from holds no {name} of this shape, so the policy may get worse at first.")
                continue
            # What is frozen from the start, such as a fixed temperature, stays as this config has it.
            trained = {key: weights[key] for key, weight in own.items() if weight.requires_grad}
            self.networks[name].load_state_dict(trained, strict=False)
