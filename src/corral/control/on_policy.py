"""What PPO and A3C share: an actor-critic, its rollouts, and the gradient of its loss in either engine."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from corral.control.algorithm import Control
from corral.control.collect import batches
from corral.control.collect.batches import Batch, Prediction
from corral.control.collect.episodes import EpisodeStatistics
from corral.control.collect.replicas import start_replicas
from corral.control.collect.rollouts import Rollout, Sampler, Sightings
from corral.control.collect.tensor_rollouts import TensorSampler
from corral.control.config import OnPolicyConfig
from corral.control.envs import Envs
from corral.control.envs.tensors import TensorEnvs
from corral.control.learn.engine import (
    Engine,
    EngineChoice,
    FusedEngine,
    TorchEngine,
    control_device,
    kernel_mismatch,
)
from corral.control.learn.optimizer import FlatAdam
from corral.control.networks.graphs import Graphed
from corral.control.policies.base import ActorCriticPolicy
from corral.control.policies.normalizers import Moments, RewardScaler
from corral.core.errors import InputError
from corral.core.log import warn_once
from corral.core.protocols import Metrics, State
from corral.functional.returns import standardized
from corral.runtime.seeds import derive_seed
from corral.runtime.updates import total_loss

ADAM_EPSILON = 1e-5


class Snapshot(NamedTuple):
    """All that a worker needs of the learner, to act and to compute a gradient as the learner would."""

    parameters: ndarray
    constants: dict[str, ndarray]
    """The network's buffers and frozen parameters."""
    observation_moments: State | None
    reward_moments: State
    steps: int
    updates: int
    resumed_at: int


class OnPolicy(Control):
    """Each worker holds a replica: the same class, built without workers and with a seed of its own."""

    config: OnPolicyConfig
    policy: ActorCriticPolicy

    def __init__(self, config: OnPolicyConfig) -> None:
        super().__init__(config)
        count = 1 if config.workers.count else config.env.num_envs  # With workers, only to see the spaces.
        envs = self._maker()(config.env, count, derive_seed(config.seed, "envs"))
        assert isinstance(envs, Envs)
        with ExitStack() as unless_stepped_here:
            unless_stepped_here.callback(envs.close)
            self._build_learner(envs)
            if not config.workers.count:
                unless_stepped_here.pop_all()
        envs.describe(count)
        self._workers = start_replicas(type(self), config) if config.workers.count else None

    def _build_learner(self, envs: Envs) -> None:
        config = self.config
        self.policy = ActorCriticPolicy.for_envs(envs, config)
        if self.policy.actions.sizes and config.model.changed_keys("log_std"):
            warn_once("model.log_std has no effect: it is for Box actions, and these are discrete.")
        may_use_tensors = not config.workers.count and config.engine != "fused"
        env_device = envs.device if isinstance(envs, TensorEnvs) and may_use_tensors else None
        device = env_device if env_device and config.device == "auto" else self._choose_device()
        network = self.policy.network.to(device)
        if config.cuda_graphs and network.device.type != "cuda":
            raise InputError(f"cuda_graphs needs device=cuda, and this run is on {network.device}.")
        self._stays_on_device = network.device == env_device
        is_fused = config.engine != "torch" and not self._stays_on_device
        self._optimizer = FlatAdam(network, ADAM_EPSILON, config.max_grad_norm, is_fused)
        self._constants = {
            name: t for name, t in network.state_dict(keep_vars=True).items() if not t.requires_grad
        }
        self._sampler = (TensorSampler if self._stays_on_device else Sampler)(envs, self.policy, self.rng)
        self._episodes = EpisodeStatistics()
        self._reward_scaler = RewardScaler(config.gamma)
        self._last_seen = Moments((envs.observation_codec.size,))
        self._resumed_at = 0
        self._follow_schedules()
        self._torch = TorchEngine(self.policy, config.cuda_graphs)
        self._graphed_backward = Graphed(self._backward, self._loss_settings)
        self._choice = EngineChoice(self, network, "the env gives tensors" if self._stays_on_device else None)
        if self._choice.is_fused:
            self._fused = FusedEngine(network, self._optimizer)
            # A call on no rows, so that compiling is not counted as training time.
            self._fused_gradient(batches.empty(self.policy.reader.codec.size), np.zeros(0, np.int64))

    @property
    def _engine(self) -> Engine:
        return self._fused if self._choice.is_fused else self._torch

    @abstractmethod
    def loss(self, batch: Batch[Tensor], prediction: Prediction) -> Mapping[str, Tensor] | Tensor: ...

    @abstractmethod
    def _fused_gradient(self, batch: Batch[ndarray], rows: ndarray) -> dict[str, float]:
        """As `_torch_gradient`, through the algorithm's kernel."""

    def _diagnostics(self, batch: Batch[Tensor], prediction: Prediction) -> dict[str, Tensor]:
        return {"entropy": prediction.entropies.mean()}

    def _choose_device(self) -> torch.device:
        return control_device(self.config, self.policy.network)

    def _follow_schedules(self) -> None:
        self.lr = self.config.scheduled(self.config.lr, self.steps)
        self.entropy_coef = self.config.scheduled(self.config.entropy_coef, self.steps)

    def _loss_settings(self) -> Metrics:
        """The numbers in the loss that may follow a schedule."""
        return {"entropy_coef": self.entropy_coef}

    # Rollouts

    def _collect(self) -> tuple[Rollout, Sightings]:
        self._update_normalizer()
        return self._sampler.collect(self._engine, self.config.rollout_steps)

    def _note(self, sightings: Sightings) -> None:
        self._episodes.add(sightings.episodes)
        self._last_seen.merge(sightings.observations)

    def _update_normalizer(self) -> None:
        """The normaliser takes in a rollout only when the next begins.

        So a rollout has one scale, and what is evaluated or saved in between sees what its last update saw.
        """
        if self.policy.normalizer and self._last_seen.count:
            self.policy.normalizer.merge(self._last_seen)
            self._last_seen = Moments(self._last_seen.mean.shape)

    def _to_batch(self, rollout: Rollout, sequence_steps: int) -> Batch:
        config = self.config
        rewards = rollout.rewards.clip(-1, 1) if config.clip_rewards else rollout.rewards
        if config.normalize_rewards:
            rewards = self._reward_scaler.update_and_scale(rewards, rollout.ended, rollout.valid)
        arrays = rewards, rollout.values, rollout.next_values, rollout.terminated, rollout.ended
        advantages = self._engine.advantages(
            arrays, config.gamma, config.gae_lambda, config.finite_horizon_gae
        )
        batch = batches.to_batch(rollout, advantages, sequence_steps)
        return (
            batch._replace(advantages=standardized(batch.advantages))
            if config.normalize_advantages
            else batch
        )

    # Workers

    def _snapshot(self) -> Snapshot:
        self._update_normalizer()
        normalizer = self.policy.normalizer
        return Snapshot(
            self._optimizer.parameters.cpu().numpy(),
            {name: tensor.cpu().numpy() for name, tensor in self._constants.items()},
            normalizer.state_dict() if normalizer else None,
            self._reward_scaler.state_dict(),
            self.steps,
            self.updates,
            self._resumed_at,
        )

    def _adopt(self, snapshot: Snapshot) -> None:
        """Bring a replica up to date."""
        if snapshot.resumed_at != self._resumed_at:  # A resumed run must not replay its first episodes.
            self._start_episodes(snapshot.resumed_at)
            self.rng.bit_generator.state = np.random.PCG64([self.config.seed, snapshot.resumed_at]).state
        self._optimizer.parameters.numpy()[:] = snapshot.parameters
        for name, values in snapshot.constants.items():
            self._constants[name].numpy()[...] = values
        if self.policy.normalizer and snapshot.observation_moments:
            self.policy.normalizer.load_state_dict(snapshot.observation_moments)
        self._reward_scaler.load_state_dict(snapshot.reward_moments)
        self.steps, self.updates = snapshot.steps, snapshot.updates
        self._follow_schedules()

    # Gradients

    def _gradient_function(self, batch: Batch, size: int) -> Callable[..., dict[str, float]]:
        """The fused one only for as long as it gives the gradient of `loss`. `size` is a minibatch's."""
        self._optimizer.check_covers(self.policy.network)
        self._choice.review()
        self._choice.check_once(partial(self._kernel_mismatch, batch, size))
        return self._fused_gradient if self._choice.is_fused else self._torch_gradient

    def _torch_gradient(self, batch: Batch, rows: ndarray) -> dict[str, float]:
        """Leave the gradient of the loss over `rows` in the parameters, and return its metrics."""
        observations, *others = batches.take(batch, rows)
        # A graph would go on using the Python values that an overriding loss read when it was captured.
        is_graphed = self.config.cuda_graphs and not self._choice.edit()
        backward = self._graphed_backward if is_graphed else self._backward
        (means,) = backward(self.policy.reader.inputs(observations), *map(self._torch.tensor, others))
        return dict(zip(self._metric_names, means.tolist(), strict=True))

    def _backward(self, *columns: Tensor) -> tuple[Tensor]:
        """The metrics come as one tensor, so that the host waits only once before it judges the KL."""
        minibatch, network = Batch(*columns), self.policy.network
        features, _ = network.features(minibatch.observations, minibatch.memory, minibatch.follows)
        distribution = network.distribution(features, minibatch.masks)
        log_probs = distribution.log_prob(minibatch.actions)
        prediction = Prediction(log_probs, distribution.entropy(), network.values(features))
        loss, means = total_loss(self.loss(minibatch, prediction), Tensor.mean)
        self._optimizer.clear_gradients()
        loss.backward()
        with torch.no_grad():
            means |= self._diagnostics(minibatch, prediction)
        self._metric_names = list(means)
        return (torch.stack([mean.detach().to(loss.device) for mean in means.values()]),)

    def _kernel_mismatch(self, batch: Batch[ndarray], size: int) -> str | None:
        rows = np.arange(min(len(batch.returns), size))
        # At first every ratio is 1 and no value has moved. Jitter brings any clipped branches into play.
        jitter = np.random.default_rng(0).standard_normal((2, len(batch.returns)), np.float32) / 2
        probe = batch._replace(log_probs=batch.log_probs + jitter[0], values=batch.values + jitter[1])
        reference, fused = (
            partial(self._torch_gradient, probe, rows),
            partial(self._fused_gradient, probe, rows),
        )
        return kernel_mismatch(self._optimizer, self.policy.network, reference, fused)

    # The lifecycle

    def state_dict(self) -> State:
        return {
            **super().state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "reward_scaler": self._reward_scaler.state_dict(),
            "sampler": {"episodes": self._episodes.state_dict(), "last_seen": self._last_seen.state_dict()},
        }

    def load_state_dict(self, state: State) -> None:
        self._start_episodes(state["steps"])
        super().load_state_dict(state)
        self._optimizer.load_state_dict(state["optimizer"])
        self._reward_scaler.load_state_dict(state["reward_scaler"])
        self._episodes.load_state_dict(state["sampler"]["episodes"])
        self._last_seen.load_state_dict(state["sampler"]["last_seen"])

    def _start_episodes(self, resumed_at: int) -> None:
        self._resumed_at = resumed_at
        self._reward_scaler.start_episodes()
        if self._workers:
            self._workers.drain()
        else:
            self._sampler.reset(derive_seed(self.config.seed, "envs", resumed_at))

    def close(self) -> None:
        (self._workers or self._sampler.envs).close()
