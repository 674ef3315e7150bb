"""Scoring a policy that learned from logs in an env, if it has one."""

from contextlib import closing
from typing import Any

from corral.control.envs.make import one_python_env
from corral.control.evaluation import EnvEvaluator
from corral.control.offline import handover
from corral.control.offline.policy import OfflinePolicy
from corral.core.errors import InputError
from corral.core.protocols import Metrics, Outcomes
from corral.runtime.algorithm import Algorithm
from corral.runtime.parts import Part
from corral.runtime.storage.checkpoints import Checkpoint

_NO_ENV = (
    "This run learned from logs, and has no env. Judge it with `corral ope LOGS --policy RUN`, or give an "
    "env to play, as in env=CartPole-v1."
)


class _NoEnv(Part):
    def evaluate(self, episodes: int, seed: int) -> Outcomes:
        raise InputError(_NO_ENV)


def evaluator_for(algorithm: Algorithm) -> Part:
    return EnvEvaluator(algorithm) if algorithm.config.env.id else _NoEnv()


class Player(Algorithm):
    """Stands in for BC or IQL with a stored policy, so that playing it needs no logs."""

    def __init__(self, config: Any, found: Checkpoint) -> None:
        super().__init__(config)
        if not config.env.id:
            raise InputError(_NO_ENV)
        if found.manifest.policy != OfflinePolicy.kind:
            raise InputError("The saved policy does not fit: it comes from another kind of algorithm.")
        state = found.read("policy")
        with closing(one_python_env(config)) as envs:
            handover.check_fit(state, envs.spec)
        self.policy = OfflinePolicy.from_state(state, trust_code=False, network=config.model.network).coded()
        self.evaluator = EnvEvaluator(self)

    def step(self) -> Metrics:
        raise InputError("A stored policy only plays. To train it on, use resume or init_from.")
