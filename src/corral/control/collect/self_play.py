"""Training against past policies: the pool that keeps them, and the seats that they take."""

from typing import Any

import numpy as np
from numpy import ndarray

from corral.control.envs.teams.spec import sides_of
from corral.control.policies.team import TeamPolicy
from corral.core.errors import InputError
from corral.core.protocols import State


class Pool:
    """A reservoir (Vitter 1985): every policy that was offered is as likely to be in it as any other."""

    def __init__(self, algorithm: Any) -> None:
        self._algorithm = algorithm
        self.policies: list[State] = []
        self._offered = self._next_offer = 0

    def draw(self) -> State:
        """The opponent for a rollout. The present policy is offered first, if it is time."""
        algorithm, settings = self._algorithm, self._algorithm.config.self_play
        del self.policies[settings.pool_size :]  # A resumed run may have a smaller one.
        if algorithm.steps >= self._next_offer:
            self._offered, self._next_offer = self._offered + 1, algorithm.steps + settings.every_steps
            if len(self.policies) < settings.pool_size:
                self.policies.append(algorithm.policy.state_dict())
            elif (place := algorithm.rng.integers(self._offered)) < settings.pool_size:
                self.policies[place] = algorithm.policy.state_dict()
        return self.policies[algorithm.rng.integers(len(self.policies))]

    def state_dict(self) -> State:
        return {"policies": list(self.policies), "offered": self._offered, "next_offer": self._next_offer}

    def load_state_dict(self, state: State) -> None:
        self.policies, self._offered, self._next_offer = (
            state["policies"],
            state["offered"],
            state["next_offer"],
        )


class Seats:
    """Which agents a past policy plays. In each episode against it, the learner keeps one side."""

    def __init__(self, algorithm: Any, count: int) -> None:
        self._algorithm, policy = algorithm, algorithm.policy
        sides = sides_of(policy.spec.names)
        if len(sides) < 2:
            raise InputError("self_play needs at least two agents.")
        self._others = np.array([~np.isin(range(len(policy.agents)), side) for side in sides.values()])
        network = algorithm.config.model.network
        self.opponent: TeamPolicy = type(policy).from_state(
            policy.state_dict(), trust_code=True, network=network
        )
        self.opponent.network.to(policy.preprocessor.device())
        self.frozen = np.zeros((count, len(policy.agents)), bool)
        self._state = policy.initial_state(count)

    def deal(self, envs: ndarray) -> None:
        """For the envs of these numbers, whose episodes are new."""
        rng, share = self._algorithm.rng, self._algorithm.config.self_play.past_share
        sides, is_past = rng.integers(len(self._others), size=len(envs)), rng.random(len(envs)) < share
        self.frozen = self.frozen.copy()
        self.frozen[envs], self._state[envs] = self._others[sides] & is_past[:, None], 0

    def overrule(self, actions: ndarray, observations: ndarray, masks: ndarray) -> None:
        """Put the past policy's actions in its seats."""
        spec = self.opponent.spec
        masks = spec.only(self.frozen, masks)
        own, self._state = self.opponent.act_flat(observations, masks, self._state, self._algorithm.rng)
        for agent, span in enumerate(spec.action_spans):
            actions[self.frozen[:, agent], span] = own[self.frozen[:, agent], span]
