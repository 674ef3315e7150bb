"""Collecting rollouts, for algorithms that learn from what their policy has just done."""

from collections.abc import Sequence

import numpy as np

from corral.control.batches import Rollout
from corral.control.collect.compiled_rollouts import CompiledStepper
from corral.control.collect.episodes import EpisodeStatistics
from corral.control.collect.fused_rollouts import FusedStepper
from corral.control.collect.replicas import Snapshot, start_replicas
from corral.control.collect.schedule import EnvSchedule
from corral.control.collect.steppers import RolloutStatistics, Stepper, TensorStepper
from corral.control.envs.base import Envs
from corral.control.envs.compiled.batch import CompiledEnvs
from corral.control.envs.single import SingleAgentEnvs
from corral.control.learn.learner import Learner
from corral.control.policies.actor_critic import ActorCriticPolicy
from corral.control.spaces.normalizers import Moments, RewardScaler
from corral.core.errors import InputError
from corral.core.protocols import Metrics, State
from corral.functional.arrays import on_host
from corral.runtime.algorithm import Algorithm
from corral.runtime.parts import AlgorithmPart
from corral.runtime.seeds import derive_seed


class RolloutCollector(AlgorithmPart):
    """Collects here or in workers, and keeps the statistics of episodes, observations and rewards."""

    def __init__(self, algorithm: Algorithm, envs: Envs, learner: Learner) -> None:
        if not (isinstance(algorithm.policy, ActorCriticPolicy) and isinstance(envs, SingleAgentEnvs)):
            raise InputError("A RolloutCollector needs an ActorCriticPolicy and an OnPolicyConfig.")
        super().__init__(algorithm)
        self._learner, self._policy = learner, algorithm.policy
        self.envs, self._stepper = envs, self._new_stepper(envs)
        self.episodes = EpisodeStatistics(envs.spec.agent_names, self.config.log.info)
        self.reward_scaler = RewardScaler(self.config.gamma)
        self._last_seen = Moments((envs.observation_codec.size,))
        """Of the observations that the normaliser has yet to take in."""
        self._resumed_at = 0
        self.schedule = EnvSchedule(algorithm, None if self.config.workers.count else envs)
        self.workers = start_replicas(algorithm, RolloutCollector) if self.config.workers.count else None
        envs.workers = self.workers

    def _new_stepper(self, envs: SingleAgentEnvs) -> Stepper | TensorStepper:
        parts = envs, self._policy, self._algorithm.rng
        if self._policy.takes_tensors:
            return TensorStepper(*parts)
        if self.config.workers.count:  # These envs are closed, and only the workers' step.
            return Stepper(*parts)
        stepper = CompiledStepper(*parts) if isinstance(envs, CompiledEnvs) else FusedStepper(*parts)
        stepper.prepare(self._learner.actor, self.config.rollout_steps)
        return stepper

    def collect(self) -> Rollout:
        """Step every env `rollout_steps` times. Rewards come clipped and scaled, as the config asks."""
        with self._clock, self._algorithm.collecting():
            if self.workers:
                results = self.workers.map("collector.sample_for", self.snapshot())
            else:
                results = [self.sample()]
            for _, statistics in results:
                self.record(statistics)
            rollout = _side_by_side([rollout for rollout, _ in results])
        return self.scale_rewards(rollout)

    def sample(self) -> tuple[Rollout, RolloutStatistics]:
        """A rollout of this process's envs, with their own rewards. Its statistics are not yet recorded."""
        self._update_normalizer()
        self.schedule.follow()
        return self._stepper.roll_out(self._learner.actor, self.config.rollout_steps)

    def record(self, statistics: RolloutStatistics) -> None:
        self.episodes.add(statistics.episodes)
        self._last_seen.merge(statistics.observations)

    def scale_rewards(self, rollout: Rollout) -> Rollout:
        rewards = rollout.rewards.clip(-1, 1) if self.config.clip_rewards else rollout.rewards
        if self.config.normalize_rewards:
            rewards = self.reward_scaler.update_and_scale(rewards, rollout.ended, rollout.valid)
        return rollout._replace(rewards=rewards)

    def metrics(self) -> Metrics:
        restarts = self.workers.metrics() if self.workers else {}
        seen = self.episodes.metrics() | self.schedule.metrics()
        return {**seen, "rollout_seconds": self._clock.lap(), **restarts}

    def _update_normalizer(self) -> None:
        """The normaliser takes in a rollout only when the next begins.

        So a rollout has one scale, and what is evaluated or saved in between sees what its last update saw.
        """
        if self._policy.normalizer and self._last_seen.count:
            self._policy.normalizer.merge(self._last_seen)
            self._last_seen = Moments(self._last_seen.mean.shape)

    # Workers

    def snapshot(self) -> Snapshot:
        self._update_normalizer()
        self.schedule.follow()
        normalizer = self._policy.normalizer
        weights = [tensor.cpu().numpy() for tensor in self._learner.weights]
        moments = normalizer.state_dict() if normalizer else None, self.reward_scaler.state_dict()
        return Snapshot(weights, *moments, self._algorithm.steps, self._algorithm.updates, self._resumed_at)

    def load_snapshot(self, snapshot: Snapshot) -> None:
        """Bring a replica up to date."""
        algorithm = self._algorithm
        algorithm.steps, algorithm.updates = snapshot.steps, snapshot.updates
        if snapshot.resumed_at != self._resumed_at:  # A resumed run must not replay its first episodes.
            self._start_episodes(snapshot.resumed_at)
            fresh = np.random.PCG64([self.config.seed, snapshot.resumed_at])
            algorithm.rng.bit_generator.state = fresh.state
        for tensor, values in zip(self._learner.weights, snapshot.weights, strict=True):
            tensor.numpy()[...] = values
        if self._policy.normalizer and snapshot.observation_moments:
            self._policy.normalizer.load_state_dict(snapshot.observation_moments)
        self.reward_scaler.load_state_dict(snapshot.reward_moments)

    def sample_for(self, snapshot: Snapshot) -> tuple[Rollout, RolloutStatistics]:
        """Runs in a worker."""
        self.load_snapshot(snapshot)
        rollout, statistics = self.sample()
        return Rollout._make(map(on_host, rollout)), statistics

    # Saving

    def state_dict(self) -> State:
        seen = {"episodes": self.episodes.state_dict(), "last_seen": self._last_seen.state_dict()}
        if isinstance(self._stepper, CompiledStepper):  # Only its envs can go on in mid-episode.
            seen["episodes_so_far"] = {
                "reward_sums": np.array(self.reward_scaler._sums),
                "memory": self._stepper.memory,
            }
        return {"reward_scaler": self.reward_scaler.state_dict(), "sampler": seen}

    def load_state_dict(self, state: State) -> None:
        self._start_episodes(state["steps"])
        if isinstance(self._stepper, CompiledStepper) and self.envs.restore(state):
            so_far = state["sampler"]["episodes_so_far"]
            self.reward_scaler._sums, self._stepper.memory = so_far["reward_sums"], so_far["memory"]
        self.reward_scaler.load_state_dict(state["reward_scaler"])
        self.episodes.load_state_dict(state["sampler"]["episodes"])
        self._last_seen.load_state_dict(state["sampler"]["last_seen"])

    def _start_episodes(self, resumed_at: int) -> None:
        self._resumed_at = resumed_at
        self.reward_scaler.start_episodes()
        self.schedule.follow()
        if self.workers:
            self.workers.drain()
        else:
            self._stepper.reset(derive_seed(self.config.seed, "envs", resumed_at))

    def close(self) -> None:
        if self.workers:
            self.workers.close()


def _side_by_side(rollouts: Sequence[Rollout]) -> Rollout:
    if len(rollouts) == 1:  # Joining would copy every frame.
        return rollouts[0]
    return Rollout._make(np.concatenate(arrays, axis=1) for arrays in zip(*rollouts, strict=True))
