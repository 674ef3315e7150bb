"""From trials to verdicts. docs/regress.md states each rule."""

from collections.abc import Iterable, Sequence
from statistics import fmean, median

from corral.core.log import rounded
from corral.functional.intervals import ratio_interval
from corral.regress.results import WORST_FIRST, CaseResult, Check, CheckName, Result, Trial, Verdict
from corral.regress.suite import Case

Trials = Sequence[Trial]


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=WORST_FIRST.index, default="unchecked")


def judge(case: Case, result: CaseResult, baseline: Result | None) -> None:
    """Fill in the checks and the verdict."""
    trials = result.latest()
    before = None
    if case.variants:
        first, second = case.variants
        before = [trial for trial in result.trials if trial.variant == first]
        aside = ", and not the baseline" if baseline else ""
        result.notes.append(f"{second} is judged against {first}{aside}.")
    elif baseline:
        earlier = next((old for old in baseline.cases if old.name == case.name and not old.error), None)
        before = earlier.latest() if earlier else []
        if earlier:
            changed = [key for key, new in result.definition.items() if earlier.definition.get(key) != new]
            if changed:
                result.notes.append(f"The baseline's case differs in: {', '.join(changed)}.")
            if edited := [key for key, new in result.digests.items() if earlier.digests.get(key, new) != new]:
                result.notes.append(f"The baseline ran other code as: {', '.join(edited)}.")
    tolerance = case.tolerance
    result.checks = [learning(trials, case.bar.reward, before, tolerance.reward)] if case.episodes else []
    result.checks += [speed(trials, before, tolerance.speed), memory(trials, before, tolerance.memory)]
    result.verdict = worst(check.verdict for check in result.checks)


def learning(trials: Trials, bar: float | None, before: Trials | None, tolerance: float) -> Check:
    scores = _by_seed(trials)
    middle = median(scores)
    detail = f"median {rounded(middle)} of {' / '.join(map(rounded, scores))}"
    verdicts: list[Verdict] = []
    reference = bar
    if bar is not None:
        verdicts.append("fine" if middle >= bar else "regressed")
        detail += f", needs {bar:g}"
    if earlier := _by_seed(before or []):
        reference = median(earlier)
        if middle >= reference - tolerance * abs(reference):
            verdicts.append("fine")
        else:
            verdicts.append("regressed" if _ranks_lower(scores, earlier) else "inconclusive")
        detail += f", was {rounded(reference)}"
    elif before is not None:
        verdicts = verdicts or ["inconclusive"]
        detail += ", and the baseline has none"
    return Check(name="learning", verdict=worst(verdicts), value=middle, reference=reference, detail=detail)


def _ranks_lower(scores: Sequence[float], earlier: Sequence[float]) -> bool:
    """A one-sided rank test at 5%. With three seeds a side, every score must be below every earlier one."""
    from scipy.stats import PermutationMethod, mannwhitneyu  # Slow to import, and needed only after a fall.

    if min(len(scores), len(earlier)) < 2:
        return False
    test = mannwhitneyu(scores, earlier, alternative="less", method=PermutationMethod(random_state=0))
    return bool(test.pvalue <= 0.05 + 1e-9)


def speed(trials: Trials, before: Trials | None, tolerance: float) -> Check:
    both = [*trials, *(before or [])]
    # Another Python or NumPy would move the calibration workload too, and so hide its own effect.
    is_comparable = len({trial.yardstick for trial in both}) == 1
    is_calibrated = is_comparable and all(trial.calibrated_speed for trial in both)
    check = _compare("speed", trials, before, "calibrated_speed" if is_calibrated else "speed", -tolerance)
    if check.value is None:
        check.detail += ", as a run of one batch has only warmed up"
    if check.change is not None:
        check.detail += ", calibrated" if is_calibrated else ", not calibrated"
    return check


def memory(trials: Trials, before: Trials | None, tolerance: float) -> Check:
    return _compare("memory", trials, before, "peak_mb", tolerance)


def _compare(name: CheckName, now: Trials, before: Trials | None, by: str, allowed: float) -> Check:
    """Judge the change in the trials' field `by`. `allowed` is negative where a fall is the regression."""
    shown, unit = ("speed", "steps/s") if name == "speed" else ("peak_mb", "MB")
    check = Check(name=name, verdict="unchecked" if before is None else "inconclusive", detail="not measured")
    new = [trial for trial in now if getattr(trial, shown)]
    old = [trial for trial in before or [] if getattr(trial, shown)]
    if not new:
        return check
    check.value = median(getattr(trial, shown) for trial in new)
    check.detail = f"{rounded(check.value)} {unit}"
    if not old:
        if before is not None:
            check.detail += ", and the baseline has none"
        return check
    check.reference = median(getattr(trial, shown) for trial in old)
    compared = [getattr(trial, by) for trial in new], [getattr(trial, by) for trial in old]
    check.change, check.low, check.high = ratio_interval(*compared)
    check.detail += f", was {rounded(check.reference)}: {check.change:+.1%}"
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


def _by_seed(trials: Trials) -> list[float]:
    scores: dict[int, list[float]] = {}
    for trial in trials:
        if trial.score is not None:
            scores.setdefault(trial.seed, []).append(trial.score)
    return [fmean(repeats) for repeats in scores.values()]
