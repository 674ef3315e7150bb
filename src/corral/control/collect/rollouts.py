"""Collecting rollouts, for algorithms that learn from what their policy has just done."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from corral.control.batches import Rollout
from corral.control.collect.compiled_rollouts import CompiledStepper
from corral.control.collect.episodes import EpisodeStatistics
from corral.control.collect.fused_rollouts import FusedStepper
from corral.control.collect.replicas import Snapshot, start_replicas
from corral.control.collect.schedule import EnvSchedule
from corral.control.collect.self_play import Pool, Seats
from corral.control.collect.steppers import RolloutStatistics, Stepper, TensorStepper
from corral.control.collect.team_rollouts import TeamStepper
from corral.control.envs.base import Envs
from corral.control.envs.compiled.batch import CompiledEnvs
from corral.control.envs.single import SingleAgentEnvs
from corral.control.learn.learner import Learner
from corral.control.learn.teams import TeamLearner
from corral.control.policies.actor_critic import ActorCriticPolicy
from corral.control.policies.actor_critic_team import ActorCriticTeam
from corral.control.spaces.normalizers import Moments, ObservationNormalizer, RewardScaler
from corral.core.errors import InputError
from corral.core.protocols import Metrics, State
from corral.functional.arrays import on_host
from corral.runtime.algorithm import Algorithm
from corral.runtime.parts import AlgorithmPart
from corral.runtime.seeds import derive_seed


class RolloutCollector(AlgorithmPart):
    """Collects here or in workers, and keeps the statistics of episodes, observations and rewards."""

    def __init__(self, algorithm: Algorithm, envs: Envs, learner: Learner | TeamLearner) -> None:
        super().__init__(algorithm)
        self.envs, self._learner = envs, learner
        self._stepper, self._normalizers = self._new_stepper(algorithm.policy)
        self.episodes = EpisodeStatistics(envs.spec.agent_names, self.config.log.info)
        self.reward_scalers = [RewardScaler(self.config.gamma) for _ in learner.roles]
        self._last_seen = [Moments(own.mean.shape if own else ()) for own in self._normalizers]
        """Of the observations that each normaliser has yet to take in."""
        self._seats = self._stepper.seats if isinstance(self._stepper, TeamStepper) else None
        self.pool = Pool(algorithm) if self._seats else None
        self._resumed_at = 0
        self.schedule = EnvSchedule(algorithm, None if self.config.workers.count else envs)
        self.workers = start_replicas(algorithm, RolloutCollector) if self.config.workers.count else None
        envs.workers = self.workers

    def _new_stepper(self, policy: Any) -> tuple[Any, list[ObservationNormalizer | None]]:
        """With the normalisers that its statistics are for."""
        envs, rng = self.envs, self._algorithm.rng
        if isinstance(policy, ActorCriticTeam):
            seats = Seats(self._algorithm, envs.count) if self.config.self_play.enabled else None
            distinct = dict.fromkeys(policy.preprocessor.parts)
            return TeamStepper(envs, policy, rng, seats), [own.normalizer for own in distinct]
        if not (isinstance(policy, ActorCriticPolicy) and isinstance(envs, SingleAgentEnvs)):
            raise InputError("A RolloutCollector needs an ActorCriticPolicy and an OnPolicyConfig.")
        if policy.takes_tensors:
            return TensorStepper(envs, policy, rng), [policy.normalizer]
        if self.config.workers.count:  # These envs are closed, and only the workers' step.
            return Stepper(envs, policy, rng), [policy.normalizer]
        stepper = (CompiledStepper if isinstance(envs, CompiledEnvs) else FusedStepper)(envs, policy, rng)
        stepper.prepare(self._learner.roles[0].actor, self.config.rollout_steps)
        return stepper, [policy.normalizer]

    def collect(self) -> Rollout:
        """Step every env `rollout_steps` times, and advance `steps`. Rewards come clipped and scaled."""
        (rollout,), steps = self.collect_by_role()
        self._algorithm.steps += steps
        return rollout

    def collect_by_role(self) -> tuple[list[Rollout], int]:
        """A rollout for each of the learner's roles, and the number of steps, for the caller to add."""
        with self._clock, self._algorithm.collecting():
            if self.workers:
                results = self.workers.map("collector.sample_for", self.snapshot())
            else:
                self._meet(self.pool.draw() if self.pool else None)
                results = [self._sample_by_role()]
            by_worker, statistics = zip(*results, strict=True)
            for own in statistics:
                self.record(own)
            rollouts = list(map(_side_by_side, zip(*by_worker, strict=True)))
        scaled = [self.scale_rewards(rollout, role) for role, rollout in enumerate(rollouts)]
        return scaled, sum(own.steps for own in statistics)

    def sample(self) -> tuple[Rollout, RolloutStatistics]:
        """A rollout of this process's envs, with their own rewards. Its statistics are not yet recorded."""
        (rollout,), statistics = self._sample_by_role()
        return rollout, statistics

    def _sample_by_role(self) -> tuple[list[Rollout], RolloutStatistics]:
        self._update_normalizers()
        self.schedule.follow()
        actors, steps = [learner.actor for learner in self._learner.roles], self.config.rollout_steps
        if isinstance(self._stepper, TeamStepper):
            return self._stepper.roll_out(actors, steps)
        rollout, statistics = self._stepper.roll_out(actors[0], steps)
        return [rollout], statistics

    def _meet(self, opponent: State | None) -> None:
        if self._seats and opponent:
            self._seats.opponent.load_state_dict(opponent)

    def record(self, statistics: RolloutStatistics) -> None:
        self.episodes.add(statistics.episodes)
        for unseen, moments in zip(self._last_seen, statistics.observations, strict=True):
            unseen.merge(moments)

    def scale_rewards(self, rollout: Rollout, role: int = 0) -> Rollout:
        rewards = rollout.rewards.clip(-1, 1) if self.config.clip_rewards else rollout.rewards
        if self.config.normalize_rewards:
            rewards = self.reward_scalers[role].update_and_scale(rewards, rollout.ended, rollout.valid)
        return rollout._replace(rewards=rewards)

    def metrics(self) -> Metrics:
        """The statistics of recent episodes, and the time spent collecting."""
        restarts = self.workers.metrics() if self.workers else {}
        seen = self.episodes.metrics() | self.schedule.metrics()
        return {**seen, "rollout_seconds": self._clock.lap(), **restarts}

    def _update_normalizers(self) -> None:
        """A normaliser takes in a rollout only when the next begins.

        So a rollout has one scale, and what is evaluated or saved in between sees what its last update saw.
        """
        for index, (normalizer, unseen) in enumerate(zip(self._normalizers, self._last_seen, strict=True)):
            if normalizer and unseen.count:
                normalizer.merge(unseen)
                self._last_seen[index] = Moments(unseen.mean.shape)

    # Workers

    def snapshot(self) -> Snapshot:
        self._update_normalizers()
        self.schedule.follow()
        return Snapshot(
            weights=[tensor.cpu().numpy() for tensor in self._learner.weights],
            moments=[own.state_dict() for own in self._moments()],
            opponent=self.pool.draw() if self.pool else None,
            steps=self._algorithm.steps,
            updates=self._algorithm.updates,
            resumed_at=self._resumed_at,
        )

    def _moments(self) -> list[Moments]:
        return [*filter(None, self._normalizers), *self.reward_scalers]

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
        _load_each(self._moments(), snapshot.moments)
        self._meet(snapshot.opponent)

    def sample_for(self, snapshot: Snapshot) -> tuple[list[Rollout], RolloutStatistics]:
        """Runs in a worker."""
        self.load_snapshot(snapshot)
        rollouts, statistics = self._sample_by_role()
        return [Rollout._make(map(on_host, rollout)) for rollout in rollouts], statistics

    # Saving

    def _team_moments(self) -> list[Moments]:
        """What only a team has: the other roles' statistics, and last any normaliser of the env's state."""
        return [*self.reward_scalers[1:], *self._last_seen[1:], *self._state_normalizers()]

    def _state_normalizers(self) -> list[ObservationNormalizer]:
        """The one that follows the roles' own, if there is one. No policy saves it."""
        return [own for own in self._normalizers[len(self.reward_scalers) :] if own]

    def state_dict(self) -> State:
        scaler = self.reward_scalers[0]
        seen = {"episodes": self.episodes.state_dict(), "last_seen": self._last_seen[0].state_dict()}
        if isinstance(self._stepper, CompiledStepper):  # Only its envs can go on in mid-episode.
            seen["episodes_so_far"] = {"reward_sums": np.array(scaler.sums), "memory": self._stepper.memory}
        state: State = {"reward_scaler": scaler.state_dict(), "sampler": seen}
        if moments := self._team_moments():
            state["team_moments"] = [own.state_dict() for own in moments]
        return state | ({"pool": self.pool.state_dict()} if self.pool else {})

    def load_state_dict(self, state: State) -> None:
        scaler = self.reward_scalers[0]
        self._start_episodes(state["steps"])
        if isinstance(self._stepper, CompiledStepper) and self.envs.restore(state):
            so_far = state["sampler"]["episodes_so_far"]
            scaler.sums, self._stepper.memory = so_far["reward_sums"], so_far["memory"]
        scaler.load_state_dict(state["reward_scaler"])
        self.episodes.load_state_dict(state["sampler"]["episodes"])
        self._last_seen[0].load_state_dict(state["sampler"]["last_seen"])
        _load_each(self._team_moments(), state.get("team_moments", ()))
        if self.pool:
            self.pool.load_state_dict(state["pool"])

    def take_from_init(self, training: Callable[[], State]) -> None:
        """The policy's critics have come with it, and need the state's scale."""
        for normalizer in self._state_normalizers():
            if saved := training().get("team_moments"):
                normalizer.load_state_dict(saved[-1])

    def _start_episodes(self, resumed_at: int) -> None:
        self._resumed_at = resumed_at
        for scaler in self.reward_scalers:
            scaler.start_episodes()
        self.schedule.follow()
        if self.workers:
            self.workers.drain()
        else:
            self._stepper.reset(derive_seed(self.config.seed, "envs", resumed_at))

    def close(self) -> None:
        if self.workers:
            self.workers.close()


def _load_each(moments: Sequence[Moments], states: Sequence[State]) -> None:
    for own, state in zip(moments, states, strict=True):
        own.load_state_dict(state)


def _side_by_side(rollouts: Sequence[Rollout]) -> Rollout:
    if len(rollouts) == 1:  # Joining would copy every frame.
        return rollouts[0]
    return Rollout._make(np.concatenate(arrays, axis=1) for arrays in zip(*rollouts, strict=True))
