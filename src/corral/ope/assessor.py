"""Runs every estimator that the logs allow on a target policy, and gives a verdict."""

from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any

import numpy as np

from corral.data.logs import Logs
from corral.data.logs.roles import target_role
from corral.ope import diagnostics
from corral.ope.estimators import Sample, Weights, doubly_robust
from corral.ope.fqe.inputs import fqe_problem
from corral.ope.intervals import Interval, Statistic
from corral.ope.results import Assessment, Estimate
from corral.ope.targets import ColumnTarget, Target, Unavailable

ESTIMATORS = ("is", "pdis", "wis", "wpdis", "dm", "dr", "wdr")
PREFERRED = ("wdr", "wpdis", "dr", "wis", "pdis", "is", "dm")
MODELLED = ("dm", "dr", "wdr")
_MAX_UNUSABLE, _MAX_UNSEEN, _MAX_UNSUPPORTED = 0.1, 0.01, 0.05  # Larger shares draw a warning.
_ROUNDING = 1e-6


@dataclass
class _Findings:
    statistics: dict[str, Statistic] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    curves: list[dict[str, Any]] = field(default_factory=list)

    def rule_out(self, names: Sequence[str], reason: object) -> None:
        """Record why these estimators cannot run. An earlier reason stays."""
        self.reasons = dict.fromkeys(names, str(reason)) | self.reasons


class Assessor:
    def __init__(self, logs: Logs, gamma: float, horizon: int | None, assume_ended: bool) -> None:
        episodes, notes, warnings = logs.episodes, list(logs.notes), list(logs.warnings)
        if assume_ended and (count := int(np.count_nonzero(~episodes.is_ended))):
            notes.append(f"{count:,} cut-off episodes are taken as ended.")
            episodes = replace(episodes, is_ended=np.ones(len(episodes), bool))
        self.gamma, self.horizon = gamma, horizon or int(episodes.lengths.max())
        self.sample = Sample(episodes, logs.rewards, gamma, self.horizon)
        self._unusable = len(episodes) - len(self.sample)
        without_start = int(np.count_nonzero(~episodes.has_start))
        truncated_text = (
            f"were cut off before step {self.horizon:,} without ending, and feed only FQE. That favours "
            "short episodes: lower --horizon, or give --assume-ended if they were over."
        )
        for count, text in (
            (without_start, "lack their first steps, going by t, and feed only FQE."),
            (self._unusable - without_start, truncated_text),
        ):
            if count:
                messages = warnings if count > _MAX_UNUSABLE * len(episodes) else notes
                messages.append(f"{count:,} of {len(episodes):,} episodes {text}")
        self.logs = replace(logs, episodes=episodes, notes=notes, warnings=warnings)

    def assess(self, target: Target, wanted: Sequence[str], seed: int) -> Assessment:
        sample = self.sample
        found = _Findings(warnings=list(self.logs.warnings))
        weights = self._run_importance_sampling(target, found) if set(wanted) - {"dm"} else None
        if set(wanted) & set(MODELLED):
            self._run_fqe(target, weights, wanted, found, seed)
        behavior = sample.mean(sample.returns) if len(sample) else None
        estimates = {
            name: self._estimate(found.statistics[name], behavior, None if name == "dm" else weights)
            for name in ESTIMATORS
            if name in wanted and name in found.statistics
        }
        if len(sample):
            found.warnings += diagnostics.reward_warnings(sample, weights)
            found.warnings += diagnostics.cluster_warnings(sample)
        found.warnings += diagnostics.disagreements(estimates)
        logged = behavior.interval(sample.cluster_count) if behavior else None
        basis = next((name for name in PREFERRED if name in estimates), None)
        missing = [name for name in ESTIMATORS if name in wanted and name not in estimates]
        verdict, explanation = _verdict(basis, estimates, found.warnings)
        return Assessment(
            target=target.name,
            target_mode=target.mode.name,
            gamma=self.gamma,
            horizon=self.horizon,
            steps=len(self.logs.rewards),
            episodes=len(sample),
            cut_off_episodes=self._unusable,
            behavior_value=logged.value if logged else None,
            behavior_low=logged.low if logged else None,
            behavior_high=logged.high if logged else None,
            estimates=estimates,
            unavailable={name: found.reasons[name] for name in missing},
            ess=weights.effective_size if weights else None,
            mean_weight=float(weights.of_episodes.mean()) if weights else None,
            fqe=found.curves,
            warnings=found.warnings,
            notes=[*self.logs.notes, *filter(None, [target.note])],
            verdict=verdict,
            basis=basis,
            explanation=explanation,
        )

    def why_not(self, estimator: str, target: Target) -> str | None:
        """Any reason that `estimator` cannot run, found without fitting anything."""
        try:
            if estimator != "dm":
                self._weights(target)
            if estimator in MODELLED:
                fqe_problem(self.logs, target, self.gamma, self.horizon, np.random.default_rng(0))
        except Unavailable as reason:
            return str(reason)
        return None

    def _weights(self, target: Target) -> Weights:
        logged = self.logs.log_probs
        if logged is None:
            raise Unavailable(
                "the logs have no action_prob or action_logp. Name it with --column action_prob=NAME."
            )
        self._refuse_above_one(target, logged)
        if not len(self.sample):
            raise Unavailable("no episode ends or reaches the horizon.")
        return Weights(self.sample, (target.log_probs() - logged)[self.sample.rows])

    def _run_importance_sampling(self, target: Target, found: _Findings) -> Weights | None:
        sample = self.sample
        try:
            weights = self._weights(target)
        except Unavailable as reason:
            found.rule_out([name for name in ESTIMATORS if name != "dm"], reason)
            return None
        found.statistics["is"] = weights.ordinary()
        found.statistics["pdis"] = weights.per_decision(sample.rewards)
        found.statistics["wpdis"] = weights.weighted_per_decision(sample.rewards)
        if normalized := weights.weighted():
            found.statistics["wis"] = normalized
        found.rule_out(["wis"], "the target would have followed no logged episode to its end.")
        found.warnings += diagnostics.weight_warnings(sample, weights)
        return weights

    def _refuse_above_one(self, target: Target, log_probs: np.ndarray) -> None:
        logs = self.logs
        if target.has_densities or not logs.has_discrete_actions:
            return
        columns = {"action_prob" if "action_prob" in logs.roles else "action_logp": log_probs}
        if isinstance(target, ColumnTarget):
            columns[target_role(target.column)] = target.log_probs()
        hint = " A density needs its continuous action in the logs." if logs.actions is None else ""
        for role, values in columns.items():
            if values.max() > _ROUNDING:
                at = int(np.argmax(values > _ROUNDING))
                probability = np.exp(min(values[at], 700))
                logs.refuse(at, role, f"a probability of {probability:.6g} is above 1.{hint}")

    def _run_fqe(
        self,
        target: Target,
        weights: Weights | None,
        wanted: Sequence[str],
        found: _Findings,
        seed: int,
    ) -> None:
        if weights is None and "dm" not in wanted:
            return
        rng = np.random.default_rng(seed)
        try:
            problem = fqe_problem(self.logs, target, self.gamma, self.horizon, rng)
        except Unavailable as reason:
            found.rule_out(MODELLED, reason)
            return
        from corral.ope.fqe.fit import CrossFit  # Only now is torch needed.

        model = CrossFit(problem, rng)
        found.curves = [asdict(fit.curve) for fit in model.fits]
        if "dm" in wanted:
            found.statistics["dm"] = model.direct()
        if weights and model.is_cross_fitted:
            q, v = model.values(self.sample.rows)
            found.statistics["dr"], found.statistics["wdr"] = doubly_robust(self.sample, weights, q, v)
        found.rule_out(["dr", "wdr"], "cross-fitting needs two episodes or clusters.")
        if not all(fit.curve.converged for fit in model.fits):
            found.warnings.append(
                "FQE has not converged: its value was still moving when it stopped. Do not trust dm."
            )
        if (unseen := problem.unseen_share()) > _MAX_UNSEEN:
            found.warnings.append(
                f"The logs show nothing like {unseen:.0%} of the target's actions, so FQE guesses there."
            )
        # With importance weights, the warning about their mean already covers this.
        elif not weights and (unseen := model.unsupported_share()) > _MAX_UNSUPPORTED:
            found.warnings.append(
                f"The logs never try {unseen:.0%} of the target's actions in states like those where it "
                "takes them, so FQE guesses there."
            )

    def _estimate(self, target: Statistic, behavior: Statistic | None, weights: Weights | None) -> Estimate:
        sample = self.sample
        if weights:
            # When one weight dominates, the influences vanish. So add the variance of one more such episode.
            variance = float(sample.returns.var()) / max(weights.effective_size, 1) ** 2
            target = target._replace(other_variance=variance)
        difference = None
        if behavior:
            exact = astuple(target.plus(behavior, -1).interval(sample.cluster_count))
            rounding = _ROUNDING * abs(target.value)  # A difference this small counts as 0.
            difference = Interval(
                *(0.0 if number and abs(number) <= rounding else number for number in exact)
            )
        return Estimate(**asdict(target.interval(sample.cluster_count)), difference=difference)


def _verdict(basis: str | None, estimates: dict[str, Estimate], warnings: list[str]) -> tuple[str, str]:
    if basis is None:
        return "cannot tell", "No estimator can run on these logs."
    difference = estimates[basis].difference
    if not difference or difference.low is None or difference.high is None:
        return "cannot tell", "An interval needs at least two usable episodes, of different clusters."
    span = f"{difference.low:+.4g} to {difference.high:+.4g}"
    summary = f"{basis} puts the difference from the logged policy at {difference.value:+.4g} (95%: {span})"
    if warnings:
        leaning = _direction(estimates["dm"]) if "dm" in estimates and basis != "dm" else None
        hint = f" FQE alone, which nothing here confirms, says {leaning}." if leaning else ""
        return "cannot tell", f"{summary}, but the warnings say not to trust that.{hint}"
    if not (direction := _direction(estimates[basis])):
        return "cannot tell", f"{summary}, which could be either way."
    caveat = " That rests on FQE's model alone, which no weights can check." if basis == "dm" else ""
    return direction, f"{summary}.{caveat}"


def _direction(estimate: Estimate) -> str | None:
    difference = estimate.difference
    if not difference or difference.low is None or difference.high is None:
        return None
    return "better" if difference.low > 0 else "worse" if difference.high < 0 else None
