"""The verb that searches for settings."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from corral.cli.common import across_seeds, config_changes, stdout_to_stderr
from corral.core.errors import InputError, require_extra
from corral.core.log import log, rounded, table
from corral.runtime import ranks

if TYPE_CHECKING:
    from corral.core.config import RunConfig
    from corral.tune.record import Record

DEFAULT_TRIALS = 40


def tune(
    recipe: str,
    /,
    *overrides: str,
    out: Path,
    search: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = (),
    trials: int | None = None,
    minutes: float | None = None,
    finalists: int = 3,
    repeats: int = 3,
    jobs: int | None = None,
    no_trust_code: bool = False,
) -> None:
    """Search for better settings, and write them as the recipe OUT/best.yaml.

    Args:
        recipe: A built-in recipe, a YAML file, or an algorithm's name for its defaults.
        overrides: Config keys that all trials share. They are left out of the default search space.
        out: The search's folder. The same command goes on with a search that is there.
        search: KEY=LOW:HIGH, KEY=log:LOW:HIGH or KEY=A,B,C for each key. By default the algorithm's own.
        trials: How many settings to try. By default 40, or with --minutes as many as fit.
        minutes: Start no trial that would make the whole search take longer.
        finalists: How many of the best trials are trained again.
        repeats: On how many fresh seeds each of those is trained.
        jobs: How many runs train at once. By default as many as the cores allow.
        no_trust_code: Refuse a recipe that names code, instead of importing it.
    """
    require_extra("tune", "corral tune")
    from corral.core.recipes import load_config
    from corral.parallel.pool import Pool
    from corral.parallel.seeds import pool_size
    from corral.tune.folder import BEST, SearchFolder
    from corral.tune.search import Budget, Search
    from corral.tune.space import space_for

    if ranks.world_size() > 1:
        raise InputError("corral tune starts its own processes. Run it without torchrun.")
    for flag, value in {
        "trials": trials,
        "minutes": minutes,
        "finalists": finalists,
        "repeats": repeats,
    }.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"--{flag} must be above 0 (got {value}).")
    changes = config_changes(overrides, reserved=[])
    config = load_config(recipe, trust_code=not no_trust_code, **changes)
    if not config.eval.episodes:
        raise InputError("Trials are judged by evaluation, so eval.episodes must be at least 1.")
    if config.stop.steps is None and config.stop.seconds is None:
        raise InputError(
            "A trial that never reaches stop.reward would not end. Set stop.steps or stop.seconds."
        )
    size = pool_size(config, jobs)
    with stdout_to_stderr():
        space = space_for(config, search, changes)
    if trials is None and minutes is None:
        trials = DEFAULT_TRIALS
    budget, folder = Budget(trials, minutes and 60 * minutes, finalists, repeats), SearchFolder(out)
    most = None if trials is None else max(trials, (finalists + 1) * repeats)
    with stdout_to_stderr(), folder.opened(config, space) as record, Pool(size, most) as pool:
        log.info(f"Searching {' '.join(f'{key}={spec}' for key, spec in record.space.items())}")
        try:
            Search(config, space, budget, folder, record, pool).run()
        except KeyboardInterrupt:
            log.info("Interrupted. The same command goes on with the search.")
            raise
    print(*_summary(record, config), f"Recipe: {folder.path / BEST}", sep="\n")


def _summary(record: "Record", config: "RunConfig") -> list[str]:
    from corral.language.config.base import LanguageConfig
    from corral.parallel.jobs import has_only_logs
    from corral.report.comparing.verdicts import against_untuned
    from corral.scoring import DEFAULT_EPISODES
    from corral.tune.search import as_overrides

    counts = [f"{len(record.in_state(state))} {state}" for state in ("complete", "pruned", "failed")]
    rows = [["finalist", record.metric, "on each fresh seed"]]
    for own in record.finalists:
        rows.append([f"trial {own.number}", rounded(own.mean), ", ".join(map(rounded, own.scores))])
    rows += [[f"trial {number}", "failed", error] for number, error in record.disqualified.items()]
    has_rivals, winner = len(rows) > 2, record.finalists[0]
    if untuned := record.untuned:
        rows.append(["untuned", rounded(untuned.mean), ", ".join(map(rounded, untuned.scores))])
    tests = (
        "the held-out logs that judged the trials"
        if has_only_logs(config)
        else f"{DEFAULT_EPISODES} fresh episodes"
    )
    if isinstance(config, LanguageConfig):
        tests = f"up to {DEFAULT_EPISODES} held-out prompts"
    lines = [
        f"Trials: {', '.join(counts)}",
        *table(rows),
        f"Winner: trial {winner.number}, {as_overrides(record.trials[winner.number].values)}",
        across_seeds(record.metric, winner.mean, winner.low, winner.high, len(winner.seeds)),
        f"That is of each fresh seed's final policy, on {tests}.",
    ]
    if untuned:
        lines.append(against_untuned(winner.scores, untuned.scores, len(record.finalists)))
    if has_rivals:
        lines.append(
            "Choosing the best finalist flatters it a little. For a score without that, train the recipe "
            "below with --seeds 0,1,2, and evaluate that folder."
        )
    return lines
