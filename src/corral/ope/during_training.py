"""A run's evaluation from logs, in place of an env."""

from typing import Any

import numpy as np

from corral.control.config.base import ControlConfig, LogsConfig
from corral.control.offline.policy import OfflinePolicy
from corral.control.offline.seen import SeenEpisodes
from corral.core.errors import CorralError, InputError
from corral.core.log import log, warn_once
from corral.core.protocols import Outcomes
from corral.data.logs import Logs, read_logs
from corral.ope.assessor import ESTIMATORS, MODELLED, Assessor
from corral.ope.targets.base import GREEDY, STOCHASTIC, Target
from corral.ope.targets.candidates import Candidate, wanted_by
from corral.ope.targets.runs import require_single_agent, run_target

_NAME = "the policy"
_MOST_SEEN_SHARE = 0.02  # A few may match by chance.


class LogEvaluator:
    """Reads the logs, and refuses what could never be estimated, before any training."""

    def __init__(self, config: ControlConfig, algorithm: Any) -> None:
        settings = config.eval.logs
        self._policy = require_single_agent(algorithm.policy)
        self._estimator = settings.estimator
        self._mode = GREEDY if config.eval.deterministic else STOCHASTIC
        self._wanted = [name for name in ESTIMATORS if name not in MODELLED or self._estimator in MODELLED]
        logs = self._read(settings) if settings.path else algorithm.logs.choosing
        self._assessor = Assessor(logs, settings.gamma, settings.horizon, settings.assume_ended)
        if reason := self._assessor.why_not(self._estimator, self._target()):
            raise InputError(f"eval.logs.estimator cannot be {self._estimator}: {reason}")
        log.info(f"Evaluating on {len(logs.episodes):,} logged episodes, by {self._estimator}")

    def __call__(self, episodes: int, seed: int) -> Outcomes:
        result = self._assessor.assess(self._target(), self._wanted, seed)
        if self._estimator not in result.estimates:
            raise CorralError(f"The logs give no {self._estimator}: {result.unavailable[self._estimator]}")
        if result.warnings:
            warn_once(
                "The logs' estimates draw warnings, which eval_warnings counts. `corral ope` explains them."
            )
        value = result.estimates[self._estimator].value
        metrics = {"return": value, "ess": result.ess, "warnings": len(result.warnings)}
        for name, estimate in result.estimates.items():
            metrics |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
        return {name: [value] for name, value in metrics.items() if value is not None}

    def _read(self, settings: LogsConfig) -> Logs:
        policy, wanted = self._policy, wanted_by([Candidate(_NAME, self._policy)], settings.columns)
        logs = read_logs(settings.path, settings.columns, wanted, settings.policy_batch)
        if isinstance(policy, OfflinePolicy):
            fingerprints = policy.fingerprints_in(logs, _NAME)
            match = policy.seen[0].find(fingerprints)
            if match.overlaps or match.is_seen.mean() > _MOST_SEEN_SHARE:
                raise InputError(
                    "eval.logs.path holds episodes that the run trains on. Give other logs, or leave it out "
                    "to choose on logs.validation_share."
                )
            policy.remember(SeenEpisodes(*fingerprints, np.ones(len(logs.episodes), bool)))
        return logs

    def _target(self) -> Target:
        return run_target(_NAME, self._policy, self._mode, self._assessor.logs)
