"""What a search may vary: from `KEY=SPEC` to ranges and choices that suit the config."""

import json
import random
import re
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from typing import Any, NamedTuple

from corral.core import yaml
from corral.core.config import RunConfig
from corral.core.errors import InputError
from corral.core.log import log
from corral.core.schedule import Schedule
from corral.core.section import flattened, leaves

_NUMBER = r" *[-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)? *"
_RANGE = re.compile(rf"(?P<log>log:)?(?P<low>{_NUMBER}):(?P<high>{_NUMBER})")
_FORMS = "Write LOW:HIGH, log:LOW:HIGH or A,B,C, as in lr=log:1e-4:1e-2."
_UNSEARCHABLE = ("algorithm", "checkpoint", "eval", "format", "log", "logs", "name", "seed")
_OF_THE_TASK = (
    *("env.id", "env.kwargs", "env.wrappers"),
    *("rewards", "data", "temperature", "max_new_tokens", "tools", "environment", "max_turns"),
)
_COMBINATIONS_TO_TRY = 100


class Range(NamedTuple):
    """Of whole numbers if both ends are."""

    spec: str
    low: float
    high: float
    is_log: bool

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    @property
    def extremes(self) -> list[Any]:
        return [self.low, self.high]


class Choices(NamedTuple):
    spec: str
    values: list[Any]

    @property
    def extremes(self) -> list[Any]:
        return self.values

    def place_of(self, value: Any) -> int:
        return list(map(json.dumps, self.values)).index(json.dumps(value))  # As text, where true is not 1.


Space = dict[str, Range | Choices]


def space_for(config: RunConfig, words: Iterable[str], overrides: Mapping[str, Any]) -> Space:
    """The space of the `KEY=SPEC` words, or with none the algorithm's own, less what `overrides` set."""
    fixed = [key for key, _ in flattened(config.layered(overrides))]
    space = _parse_words(words)
    for key in space:
        if _overlaps(key, fixed):
            raise InputError(f"{key} is both set and searched. Leave out one of the two.")
        if _overlaps(key, _UNSEARCHABLE):
            raise InputError(f"{key} cannot be searched, as all trials must be judged alike. Set it instead.")
    space = space or _default_space(config, fixed)
    space = {key: _checked(config, key, space) for key in space}
    for key in space:
        if _overlaps(key, _OF_THE_TASK):
            _warn_unless_held(config, key)
    return space


def _warn_unless_held(config: RunConfig, key: str) -> None:
    """Some keys have a namesake under `eval`, which evaluation reads in their place."""
    holder = f"eval.{key}"
    if _overlaps(holder, [name for name, value in flattened(config.to_dict()) if value is not None]):
        return
    can_hold = key.startswith("env.") or key == "temperature"
    fix = f" Set {holder}, so that all are scored alike." if can_hold else ""
    log.warning(
        f"Searching {key} may change the task that trials are scored on, so that the easiest wins.{fix}"
    )


def parse(key: str, spec: str) -> Range | Choices:
    source = f"--search {key}={spec}"
    if match := _RANGE.fullmatch(spec):
        low, high = (yaml.parse(match[end], source) for end in ("low", "high"))
        if not all(isinstance(end, int | float) for end in (low, high)) or low >= high:
            raise InputError(f"{source}: LOW must be a number below HIGH.")
        if match["log"] and low <= 0:
            raise InputError(f"{source}: on a log scale, LOW must be above 0.")
        return Range(spec, low, high, bool(match["log"]))
    values = yaml.parse(f"[{spec}]", source)
    if spec.startswith("log:") or not isinstance(values, list) or len(values) < 2:
        raise InputError(f"{source} is no range, and no list of two or more values. {_FORMS}")
    try:
        texts = {json.dumps(value, allow_nan=False) for value in values}
    except (TypeError, ValueError):
        raise InputError(f"{source} may hold only text, finite numbers, lists and mappings.") from None
    if len(texts) < len(values):
        raise InputError(f"{source} names a value twice.")
    return Choices(spec, json.loads(json.dumps(values)))  # As they will be read back from search.json.


def _parse_words(words: Iterable[str]) -> Space:
    space: Space = {}
    for word in words:
        key, _, spec = (part.strip() for part in word.partition("="))
        if not (key and spec):
            raise InputError(f"--search takes KEY=SPEC (got '{word}'). {_FORMS}")
        if _overlaps(key, space):
            raise InputError(f"--search names {key} twice, or with a key that holds it.")
        space[key] = parse(key, spec)
    return space


def _default_space(config: RunConfig, fixed: list[str]) -> Space:
    values, space = dict(config.dotted_values()), {}
    for key, spec in getattr(config, "search_space", {}).items():
        if not _overlaps(key, fixed) and (key != "model.log_std" or _uses_log_std(config)):
            # A recipe's schedule keeps its shape.
            space[f"{key}.start" if isinstance(values.get(key), Schedule) else key] = parse(key, spec)
    if not space:
        raise InputError(
            "The algorithm has no default search space, or the overrides set all its keys. "
            "Say what to search, as in --search lr=log:1e-4:1e-2."
        )
    return space


def _uses_log_std(config: Any) -> bool:
    """Discrete actions have no std, and `init_from` brings its own."""
    from corral.control.envs.make import as_python
    from corral.control.envs.teams.make import any_maker_for

    if config.init_from:
        return False
    on_cpu = config.model_copy(update={"device": "cpu"})  # The GPU is for the trials.
    make = any_maker_for(on_cpu, with_state=False)
    with suppress(InputError), closing(make(as_python(config.env), 1, config.seed)) as envs:
        agents = envs.spec.agents if envs.spec.agent_names else [envs.spec]
        return any(agent.action_codec.box for agent in agents)
    return True  # The trials will say why the env does not start.


def _overlaps(key: str, others: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in others)


def _checked(config: RunConfig, key: str, space: Space) -> Range | Choices:
    """Refuse a value that no trial could have. A range takes the type of its key."""
    dimension = space[key]
    valid = [_valid_with(config, key, value, space) for value in dimension.extremes]
    if any(own.eval != config.eval for own in valid):
        raise InputError(f"{key} changes how trials are evaluated. Set eval.opponents, to judge them alike.")
    if isinstance(dimension, Choices):
        return dimension
    low, high = (dict(leaves(own)).get(key, end) for own, end in zip(valid, dimension.extremes, strict=True))
    if not all(isinstance(end, int | float) for end in (low, high)):
        raise InputError(f"{key} is not a number, so it has no range. List its values, as in A,B,C.")
    return dimension._replace(low=low, high=high)


def _valid_with(config: RunConfig, key: str, value: Any, space: Space) -> RunConfig:
    """A config with this value. It may be valid only beside certain values of the other keys."""
    try:
        return config.replace(**{key: value})
    except InputError as error:
        refusal = error
    rng = random.Random(0)
    for _ in range(_COMBINATIONS_TO_TRY):
        others = {name: rng.choice(own.extremes) for name, own in space.items() if rng.random() < 0.75}
        try:
            return config.replace(**others | {key: value})
        except InputError:
            continue
    raise InputError(f"In the search of {key}={space[key].spec}: {refusal}")
