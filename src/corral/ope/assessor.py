"""Runs every estimator that the logs allow on a target policy, and gives a verdict."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from corral.data.leaks import outcome_warnings
from corral.data.logs import Logs
from corral.data.logs.roles import target_role
from corral.ope import diagnostics, verdicts
from corral.ope.estimators import Sample, Weights, doubly_robust, model_errors
from corral.ope.fqe.drift import departing_share
from corral.ope.fqe.inputs import Problem, fqe_problem
from corral.ope.intervals import Interval, Statistic
from corral.ope.propensities.checks import PropensityChecks
from corral.ope.propensities.sensitivity import confounder_strength
from corral.ope.results import Assessment, Estimate, Ranking
from corral.ope.support import Gap, find_gap
from corral.ope.targets.base import ColumnTarget, Target, Unavailable, listed

if TYPE_CHECKING:
    from corral.ope.fqe.fit import CrossFit

ESTIMATORS = ("is", "pdis", "wis", "wpdis", "dm", "dr", "wdr")
MODELLED = ("dm", "dr", "wdr")
# Larger shares draw a warning. A gap that is certain gets the least room, since it may cost any amount.
_MAX_UNUSABLE, _MAX_GAP, _MAX_UNSEEN, _MAX_UNSUPPORTED, _MAX_DEPARTING = 0.1, 0.001, 0.01, 0.05, 0.05
_MAX_RARE = 0.02
_ROUNDING = 1e-6


@dataclass
class Findings:
    statistics: dict[str, Statistic] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    basis: str | None = None
    weights: Weights | None = None
    errors: np.ndarray | None = None
    """FQE's, in each row of the sample."""
    is_reached: np.ndarray | None = None
    """The rows of the sample in which the target's actions need support, if not all."""
    doubts: verdicts.Doubts = field(default_factory=verdicts.Doubts)
    notes: list[str] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    """Those large enough to draw a warning."""
    unvisited: float = 0.0
    """Without weights, the share of the target's steps that lie beyond the logged states."""
    curves: list[dict[str, Any]] = field(default_factory=list)

    def rule_out(self, names: Sequence[str], reason: object) -> None:
        """Record why these estimators cannot run. An earlier reason stays."""
        self.reasons = dict.fromkeys(names, str(reason)) | self.reasons


class Assessor:
    estimators: ClassVar[tuple[str, ...]] = ESTIMATORS

    def __init__(
        self,
        logs: Logs,
        gamma: float,
        horizon: int | None,
        assume_ended: bool,
        propensities: PropensityChecks | None = None,
    ) -> None:
        self._propensities, self._are_estimated = propensities, bool(propensities and propensities.are_used)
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
        return self.rank([target], wanted, seed).targets[0]

    def rank(self, targets: Sequence[Target], wanted: Sequence[str], seed: int) -> Ranking:
        judged = [self._judge(target, wanted, seed, len(targets)) for target in targets]
        return verdicts.ranked(judged, self.sample.cluster_count)

    def _judge(self, target: Target, wanted: Sequence[str], seed: int, candidates: int) -> verdicts.Judged:
        sample, found = self.sample, self._find(target, wanted, seed)
        doubts, weights, basis, statistics = found.doubts, found.weights, found.basis, found.statistics
        behavior = sample.mean(sample.returns) if len(sample) else None
        estimates = {name: self._estimate(own, behavior) for name, own in statistics.items()}
        overlap = self._overlap(target, found)
        support = self._support(target, found) if estimates else None
        column = target.column if isinstance(target, ColumnTarget) else None
        self._add_doubts(found, estimates, column)
        differences = {
            name: verdicts.difference(statistics[name], behavior, sample.cluster_count, candidates)
            for name in statistics.keys() & {basis, "dm"}
        }
        verdict, explanation = verdicts.verdict(basis, differences, doubts, candidates)
        confounder = None if verdict == verdicts.UNSURE else self._confounder(found, differences[basis or ""])
        logged = behavior.interval(sample.cluster_count) if behavior else None
        missing = [name for name in self.estimators if name in wanted and name not in estimates]
        result = Assessment(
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
            warnings=doubts.warnings(),
            notes=[*self.logs.notes, *target.notes, *found.notes],
            verdict=verdict,
            basis=basis,
            explanation=explanation,
            support=support,
            candidates=candidates,
            assumptions=verdicts.assumptions(
                basis, estimates, column, "cluster" in self.logs.roles, self._are_estimated
            ),
            propensities=self._propensities.report(overlap, confounder) if self._propensities else None,
        )
        answer = verdicts.answer(result, differences.get(basis or ""), doubts)
        return verdicts.Judged(replace(result, answer=answer), doubts, statistics)

    def _find(self, target: Target, wanted: Sequence[str], seed: int) -> Findings:
        found = Findings()
        if set(wanted) - {"dm"}:
            self._run_importance_sampling(target, found)
        if set(wanted) & set(MODELLED):
            self._run_fqe(target, wanted, found, seed)
        found.statistics = {
            name: self._with_heavy_tail(found.statistics[name], None if name == "dm" else found.weights)
            for name in ESTIMATORS
            if name in wanted and name in found.statistics
        }
        found.basis = next((name for name in verdicts.PREFERRED if name in found.statistics), None)
        return found

    def _add_doubts(self, found: Findings, estimates: dict[str, Estimate], column: str | None) -> None:
        doubts, weights = found.doubts, found.weights
        doubts.logs[:0] = self.logs.warnings
        if self._propensities:
            (doubts.weights if self._are_estimated else doubts.logs)[:0] = self._propensities.warnings
            doubts.questions += self._propensities.questions
        if len(self.sample):
            doubts.sample += diagnostics.reward_warnings(weights.sample if weights else self.sample, weights)
            doubts.sample += diagnostics.cluster_warnings(self.sample)
        if column is not None:
            doubts.questions += diagnostics.column_warnings(self.logs, column)
        doubts.questions += outcome_warnings(self.logs)
        if self.logs.beside_obs and (self._are_estimated or found.basis == "dm"):
            doubts.questions.append(
                f"These columns are not in obs: {listed(list(self.logs.beside_obs))}. If any was known "
                "before the action and swayed it, the verdict may be wrong: list it with the others in "
                "--column obs=NAME,NAME. Never add one that was recorded after the action."
            )
        doubts.add_disagreements(estimates)

    def why_not(self, estimator: str, target: Target) -> str | None:
        """Any reason that `estimator` cannot run, found without fitting anything."""
        try:
            if estimator != "dm":
                self._log_ratios(target)
            if estimator in MODELLED:
                fqe_problem(self.logs, target, self.gamma, self.horizon, np.random.default_rng(0))
        except Unavailable as reason:
            return str(reason)
        return None

    def _log_ratios(self, target: Target) -> np.ndarray:
        logged = self.logs.log_probs
        if logged is None:
            raise Unavailable(
                "the logs have no action_prob or action_logp. Name it with --column action_prob=NAME"
                + ("." if target.has_densities else ", or give --estimate-propensities.")
            )
        self._refuse_above_one(target, logged)
        if not len(self.sample):
            raise Unavailable("no episode ends or reaches the horizon.")
        return (target.log_probs() - logged)[self.sample.rows]

    def _run_importance_sampling(self, target: Target, found: Findings) -> None:
        sample = self.sample
        try:
            found.weights = weights = Weights(sample, self._log_ratios(target))
        except Unavailable as reason:
            found.rule_out([name for name in ESTIMATORS if name != "dm"], reason)
            return
        found.statistics["is"] = weights.ordinary()
        found.statistics["pdis"] = weights.per_decision(sample.rewards)
        found.statistics["wpdis"] = weights.weighted_per_decision(sample.rewards)
        if normalized := weights.weighted():
            found.statistics["wis"] = normalized
        found.rule_out(["wis"], "the target would have followed no logged episode to its end.")
        found.doubts.weights += diagnostics.weight_warnings(sample, weights)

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
                if role not in ("action_prob", "action_logp"):
                    hint += " Give the target's probability of the logged action, not the action it chooses."
                logs.refuse(at, role, f"a probability of {probability:.6g} is above 1.{hint}")

    def _run_fqe(self, target: Target, wanted: Sequence[str], found: Findings, seed: int) -> None:
        weights = found.weights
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
            found.errors = model_errors(self.sample, q, v)
        found.rule_out(["dr", "wdr"], "cross-fitting needs two episodes or clusters.")
        self._check_fqe(problem, model, target, found)

    def _check_fqe(self, problem: Problem, model: "CrossFit", target: Target, found: Findings) -> None:
        weights = found.weights
        if (unseen := problem.unseen_share()) > _MAX_UNSEEN:
            text = f"The logs show nothing like {unseen:.0%} of the target's actions, so FQE guesses there."
            found.gaps.append(Gap(unseen, text))
        # With importance weights, the checks of their mean already cover this.
        elif not weights and (unseen := model.unsupported_share()) > _MAX_UNSUPPORTED:
            text = (
                f"The logs never try {unseen:.0%} of the target's actions in states like those where it "
                "takes them, so FQE guesses there."
            )
            found.gaps.append(Gap(unseen, text))
        if "dm" not in found.statistics:
            return
        doubts, sample = found.doubts, self.sample
        if not all(fit.curve.converged for fit in model.fits):
            doubts.model.append(
                "FQE has not converged: its value was still moving when it stopped. Do not trust dm."
            )
        if (departing := departing_share(problem)) > _MAX_DEPARTING:
            text = (
                f"The target leaves the states that the logs show, for {departing:.0%} of its simulated "
                "steps. FQE cannot know what happens there, so do not trust dm."
            )
            doubts.model.append(text)
            if not weights:
                found.unvisited = departing
        elif not weights and len(sample) > 1 and not np.ptp(sample.returns):
            doubts.model.append(
                "Every logged episode has the same return, so the logs may not show what the target can lose."
            )
        if not problem.sizes:
            return
        if (count := max(len(np.unique(part)) for part in problem.actions.T)) > model.features:
            doubts.misfits.append(f"FQE's {model.features} features cannot tell {count:,} actions apart.")
        elif problem.steps == 1 and len(sample) == len(sample.rows) > 0:
            _, codes, counts = np.unique(
                problem.actions[sample.rows], axis=0, return_inverse=True, return_counts=True
            )
            emphasis = np.exp(target.log_probs()[sample.rows]) / counts[codes.ravel()]
            dm = found.statistics["dm"].interval(sample.cluster_count)
            doubts.misfits += diagnostics.misfit_warnings(
                sample, model.reward_errors(sample.rows), emphasis, dm
            )

    def _overlap(self, target: Target, found: Findings) -> float | None:
        """Estimates are never quite 0, so a gap in the logs shows only as a low one."""
        if not (self._are_estimated and self._propensities and found.weights):
            return None
        overlap = round(self._propensities.overlap(target, self.sample.rows, found.weights.log_ratios), 6)
        if (1 - overlap) * len(self.sample.rows) / len(self.sample) > _MAX_RARE:
            found.doubts.sample.append(
                f"The logged policy seems to take {100 * (1 - overlap):.3g}% of the target's actions seldom "
                "or never, in those states, so estimated propensities cannot tell what they earn."
            )
        return overlap

    def _confounder(self, found: Findings, difference: Interval | None) -> float | None:
        """For a verdict of better or worse. It is overturned once the interval's nearer end reaches 0."""
        if not (self._are_estimated and found.weights) or found.basis == "dm":
            return None
        assert difference and difference.low and difference.high and self.logs.log_probs is not None
        weights, propensities = found.weights, np.exp(self.logs.log_probs[self.sample.rows])
        margin = min(difference.low, difference.high, key=abs) * len(self.sample) / len(weights.sample)
        return confounder_strength(weights, propensities, found.errors, margin)

    def _support(self, target: Target, found: Findings) -> float:
        """The share of the target's actions that the logs support. Warns of the largest gap."""
        episodes, weights = self.logs.episodes, None if self._are_estimated else found.weights
        rows = self.sample.rows if weights else (episodes.t < self.horizon).nonzero()[0]
        log_ratios = weights.log_ratios if weights else None
        if found.is_reached is not None and log_ratios is not None:
            rows, log_ratios = rows[found.is_reached], log_ratios[found.is_reached]
        gap = find_gap(self.logs, target, rows, log_ratios)
        steps = len(rows) / len(self.sample if weights else episodes)  # Each is a chance to fall in the gap.
        if gap.share * steps > _MAX_GAP:
            found.gaps.append(gap)
        if found.gaps:
            found.doubts.sample.append(max(found.gaps).warning)
        return round(1 - max(max([gap, *found.gaps]).share, found.unvisited), 6)

    def _with_heavy_tail(self, statistic: Statistic, weights: Weights | None) -> Statistic:
        """When one weight dominates, the influences vanish. So add the variance of one more such episode."""
        if not weights:
            return statistic
        variance = float(weights.sample.returns.var()) / max(weights.effective_size, 1) ** 2
        variance *= (len(weights.sample) / len(self.sample)) ** 2  # Weights may be of an episode's parts.
        return statistic._replace(other_variance=variance)

    def _estimate(self, target: Statistic, behavior: Statistic | None) -> Estimate:
        count = self.sample.cluster_count
        return Estimate(
            **asdict(target.interval(count)), difference=verdicts.difference(target, behavior, count)
        )
