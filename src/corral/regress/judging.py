"""From trials to verdicts. docs/regress.md states each rule."""

from collections.abc import Iterable, Sequence
from statistics import fmean, median

from corral.core.log import figure
from corral.functional.intervals import ratio_interval
from corral.regress.results import WORST_FIRST, CaseResult, Check, Result, Trial, Verdict
from corral.regress.suite import Case


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=WORST_FIRST.index, default="unchecked")


def judge(case: Case, result: CaseResult, baseline: Result | None) -> None:
    """Fill in the checks and the verdict."""
    trials, before = result.latest(), None
    if case.variants:
        first, second = case.variants
        before = [trial for trial in result.trials if trial.variant == first]
        result.notes.append(f"{second} is judged against {first}{', and not the baseline' * bool(baseline)}.")
    elif baseline:
        earlier = next((own for own in baseline.cases if own.name == case.name and not own.error), None)
        before = earlier.latest() if earlier else []
        if earlier and (
            keys := [k for k, own in result.definition.items() if earlier.definition.get(k) != own]
        ):
            result.notes.append(f"The baseline's case differs in: {', '.join(keys)}.")
    result.checks = [
        *([learning(trials, case.bar.reward, before, case.tolerance.reward)] if case.episodes else []),
        speed(trials, before, case.tolerance.speed),
        memory(trials, before, case.tolerance.memory),
    ]
    result.verdict = worst(check.verdict for check in result.checks)


def learning(
    trials: Sequence[Trial], bar: float | None, before: Sequence[Trial] | None, tolerance: float
) -> Check:
    scores = _by_seed(trials)
    middle = median(scores)
    detail = f"median {figure(middle)} of {' / '.join(map(figure, scores))}"
    verdicts: list[Verdict] = []
    reference = bar
    if bar is not None:
        verdicts, detail = ["fine" if middle >= bar else "regressed"], f"{detail}, needs {bar:g}"
    if before is not None and not (earlier := _by_seed(before)):
        verdicts, detail = verdicts or ["inconclusive"], f"{detail}, and the baseline has none"
    elif before is not None:
        reference = median(earlier)
        is_near = middle >= reference - tolerance * abs(reference)
        verdicts.append(
            "fine" if is_near else "regressed" if _ranks_lower(scores, earlier) else "inconclusive"
        )
        detail = f"{detail}, was {figure(reference)}"
    return Check(name="learning", verdict=worst(verdicts), value=middle, reference=reference, detail=detail)


def _ranks_lower(scores: Sequence[float], earlier: Sequence[float]) -> bool:
    """A one-sided rank test at 5%. With three seeds a side, each must be below each."""
    from scipy.stats import PermutationMethod, mannwhitneyu  # Slow to import, and needed only after a fall.

    if min(len(scores), len(earlier)) < 2:
        return False
    test = mannwhitneyu(scores, earlier, alternative="less", method=PermutationMethod(random_state=0))
    return bool(test.pvalue <= 0.05 + 1e-9)


def speed(trials: Sequence[Trial], before: Sequence[Trial] | None, tolerance: float) -> Check:
    both = [*trials, *(before or [])]
    # Another Python or NumPy would move the calibration workload too, and so hide its own effect.
    is_calibrated = len({trial.yardstick for trial in both}) == 1 and all(
        own.calibrated_speed for own in both
    )

    def figures(own: Sequence[Trial]) -> list[tuple[float, float]]:
        return [(t.speed, (is_calibrated and t.calibrated_speed) or t.speed) for t in own if t.speed]

    check = _compare("speed", figures(trials), None if before is None else figures(before), -tolerance)
    if check.value is None:
        check.detail += ", as a run of one batch has only warmed up"
    if check.change is not None:
        check.detail += ", calibrated" if is_calibrated else ", not calibrated"
    return check


def memory(trials: Sequence[Trial], before: Sequence[Trial] | None, tolerance: float) -> Check:
    def figures(own: Sequence[Trial]) -> list[tuple[float, float]]:
        return [(trial.peak_mb, trial.peak_mb) for trial in own if trial.peak_mb]

    return _compare("memory", figures(trials), None if before is None else figures(before), tolerance)


def _compare(
    name: str, now: list[tuple[float, float]], before: list[tuple[float, float]] | None, allowed: float
) -> Check:
    """Each figure is a pair: as it is shown, and as it is compared. `allowed` has the sign of a loss."""
    unit = "steps/s" if name == "speed" else "MB"
    verdict = "unchecked" if before is None else "inconclusive"
    check = Check.model_validate({"name": name, "verdict": verdict, "detail": "not measured"})
    if not now:
        return check
    check.value = median(shown for shown, _ in now)
    check.detail = f"{figure(check.value)} {unit}" + ", and the baseline has none" * (before == [])
    if not before:
        return check
    check.reference = median(shown for shown, _ in before)
    check.change, check.low, check.high = ratio_interval(
        *([own for _, own in side] for side in (now, before))
    )
    check.detail += f", was {figure(check.reference)}: {check.change:+.1%}"
    if check.low is None or check.high is None:
        check.detail += " in one trial, which has no interval"
        return check
    check.detail += f" ({check.low:+.1%} to {check.high:+.1%})"
    least, most = sorted(end / allowed for end in (check.low, check.high))  # 1 is the whole tolerance.
    if most < 1:
        check.verdict = "fine"
    elif least > 0 and check.change / allowed >= 1:
        check.verdict = "regressed"
    return check


def _by_seed(trials: Sequence[Trial]) -> list[float]:
    scores: dict[int, list[float]] = {}
    for trial in trials:
        if trial.score is not None:
            scores.setdefault(trial.seed, []).append(trial.score)
    return [fmean(repeats) for repeats in scores.values()]
