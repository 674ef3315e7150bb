"""Which of a table's columns plays which role."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import NamedTuple

from corral.core.errors import InputError, suggest
from corral.data.names import matching, natural_key, normalize, splits

# A role's own name comes first, and then RLlib's.
NAMES = {
    "episode": ("episode", "eps_id"),
    "t": ("t",),
    "obs": ("obs",),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards"),
    "next_obs": ("next_obs", "new_obs"),
    "terminated": ("terminated", "terminateds", "dones", "done"),
    "truncated": ("truncated", "truncateds"),
    "action_prob": ("action_prob",),
    "action_logp": ("action_logp",),
    "cluster": ("cluster",),
    "agent": ("agent", "agent_index"),
    "action_mask": ("action_mask",),
    "next_action_mask": ("next_action_mask",),
    "position": (),  # Only when mapped: many logs have a column of that name, and hold no rankings.
}
FRAME = "frame"
"""The role of all that was known before an action, for a target that takes a data frame."""
OUTCOMES = ("action", "reward", "next_obs", "terminated", "truncated", "action_prob", "action_logp")
_WIDE_ROLES = ("obs", "next_obs", "action")
_SIGNED_ROLES = (*_WIDE_ROLES, "reward", "action_logp")
_ALTERNATIVES = {"action_prob": "action_logp", "action_logp": "action_prob"}

# Their columns keep any role of their own, such as t.
_SHARING_ROLES = ("obs", "next_obs", "cluster", "position", "chosen")

Columns = Mapping[str, str | Sequence[str] | None]


class Column(NamedTuple):
    heading: str
    field: str = ""
    """A dotted path into the heading's structs."""
    is_negated: bool = False

    @property
    def name(self) -> str:
        name = f"{self.heading}.{self.field}" if self.field else self.heading
        return f"-{name}" if self.is_negated else name


class Wanted(NamedTuple):
    """What the targets need of the logs, beyond the roles."""

    target_columns: Sequence[str] = ()
    action_columns: Sequence[str] = ()
    columns: Columns = MappingProxyType({})
    """Mappings for the roles that the user leaves open, if the logs have such columns."""
    states: bool = True
    in_order: bool = True
    """Whether any policy depends on the order of an observation's columns."""
    frame: bool = False
    gaps: bool = False
    """Whether observations may lack values."""
    rewards: bool = True
    """Whether the logs must have them. Otherwise they may be all 0."""


def by_role(columns: Columns) -> dict[str, list[str]]:
    mapped = {}
    for role, names in columns.items():
        if normalize(role) not in NAMES:
            hint = suggest(role, NAMES) or f" The roles are: {', '.join(NAMES)}."
            raise InputError(f"Unknown role '{role}' for a column.{hint}")
        listed = [names] if isinstance(names, str) else names or []
        mapped[normalize(role)] = [name for name in listed if name]
    return mapped


class ColumnRoles:
    def __init__(self, columns: Columns, wanted: Wanted) -> None:
        """`columns` is the user's own mapping."""
        self._given, self._wanted = by_role(columns), wanted
        self._given |= {target_role(name): [name] for name in wanted.target_columns}
        self._given |= {chosen_role(name): [name] for name in wanted.action_columns}
        settled = {*self._given, *(_ALTERNATIVES.get(role) for role in self._given)}
        self._suggested = {role: own for role, own in by_role(wanted.columns).items() if role not in settled}
        self.followed: dict[str, list[str]] = {}
        """The targets' own mappings that were used."""
        self.beside_obs: list[str] = []
        """If obs is the targets' own, the columns without a role."""
        self.reordered: dict[str, list[str]] = {}
        """For each pattern whose sorted columns stand otherwise in some table, that table's order."""

    def is_header(self, cells: Sequence[str]) -> bool:
        names = self._given.get("reward", [*self._suggested.get("reward", ()), *NAMES["reward"]])
        names = [*names, *(name.strip().removeprefix("-") for name in names)]
        return any(matching(heading, cells) for name in names for heading in (name, *dict(splits(name))))

    def assign(self, header: Sequence[str], source: str) -> dict[str, list[Column]]:
        """The columns of each role that `header` fills."""
        if not any(header):
            raise InputError(f"{source} is empty.")
        found = {
            role: [column for name in names for column in self._find(role, name, header, source)]
            for role, names in self._given.items()
        }
        for role, listed in self._suggested.items():
            with suppress(InputError):
                found[role] = [column for name in listed for column in self._find(role, name, header, source)]
                self.followed[role] = listed
        if "obs" in self.followed and not self._wanted.in_order:  # The logs' own may hold confounders.
            own = _named("obs", header, source) or _numbered("obs", "obs", header)
            found["obs"] = list(dict.fromkeys([*map(Column, own), *found["obs"]]))
        if found.get("position"):
            if "t" in self._given and found["t"] not in ([], found["position"]):
                raise InputError("A position orders a slate's rows, so leave out --column t.")
            found["t"] = found["position"]
        mapped = set(found)
        exclusive = [own for role in found if role.split()[0] not in _SHARING_ROLES for own in found[role]]
        taken = {column.heading for column in exclusive if not column.field}
        free = [heading for heading in header if heading not in taken]
        for role, names in NAMES.items():
            if role not in mapped and _ALTERNATIVES.get(role) not in mapped:
                # A target's column may be the logged policy's own.
                usual = header if role in _ALTERNATIVES else free
                matches = (_named(name, usual, source) or _numbered(role, name, usual) for name in names)
                found[role] = [Column(heading) for heading in next(filter(None, matches), [])]
        for role, columns in found.items():
            if len(columns) > 1 and role.split()[0] not in (*_WIDE_ROLES, "chosen"):
                several = ", ".join(column.name for column in columns)
                raise InputError(f"{source}: {role} is one column, not {several}.")
        if self._wanted.rewards and not found.get("reward"):
            hint = _offer("reward", header)
            raise InputError(f"{source} has no column 'reward'. Name it with --column reward=NAME.{hint}")
        if "obs" in self.followed:
            used = {column.heading for columns in found.values() for column in columns}
            self.beside_obs = [name for name in header if name and name not in used]
        if self._wanted.frame:
            later = {column.heading for role in OUTCOMES for column in found.get(role, ())}
            later -= {column.heading for column in found.get("obs", ())}
            found[FRAME] = [Column(name) for name in dict.fromkeys(header) if name and name not in later]
        return {role: columns for role, columns in found.items() if columns}

    def _find(self, role: str, name: str, header: Sequence[str], source: str) -> list[Column]:
        """A heading as it stands comes first, and only then does a comma, minus, dot or * mean anything."""
        if found := _named(name, header, source):
            return [Column(found[0])]
        if "," in name:
            return [column for part in name.split(",") for column in self._find(role, part, header, source)]
        if found := [heading for heading in header if _fits(heading, name)]:
            ordered = sorted(found, key=lambda heading: natural_key(normalize(heading)))
            if ordered != found:
                self.reordered[role] = found
            return [Column(heading) for heading in ordered]
        for outer, inner in splits(name):
            if inner and (found := _named(outer, header, source)):
                return [Column(found[0], inner.strip())]
        if name.strip().startswith("-"):
            if role not in _SIGNED_ROLES:
                raise InputError(f"'{name}' negates a column, which the {role.split()[0]} cannot be.")
            columns = self._find(role, name.strip()[1:], header, source)
            return [column._replace(is_negated=not column.is_negated) for column in columns]
        raise InputError(f"{source} has no column '{name}' for the {role.split()[0]}.{_offer(name, header)}")


@contextmanager
def mapped_by(key: str) -> Iterator[None]:
    """Where a config's `key` maps the columns, errors name that in place of the flags of `corral ope`."""
    try:
        yield
    except InputError as error:
        batch_key = key.replace("columns.", "policy_batch")
        raise InputError(str(error).replace("--column ", key).replace("--policy-batch", batch_key)) from error


def target_role(column: str) -> str:
    return f"target {column}"


def chosen_role(column: str) -> str:
    return f"chosen {column}"


def _fits(heading: str, pattern: str) -> bool:
    # The hyphen of a range, as in obs_[0-3], is no separator.
    ranges = iter(re.findall(r"\[[^]]+\]", pattern.lower()))
    normal = re.sub(r"\[[^]]+\]", lambda _: next(ranges), normalize(pattern))
    return bool(heading) and fnmatchcase(normalize(heading), normal)


def _named(name: str, header: Sequence[str], source: str) -> list[str]:
    alike = matching(name, header)
    if len(alike) > 1:
        raise InputError(f"{source} has two columns named '{name}'. Rename one.")
    return alike


def _numbered(role: str, name: str, header: Sequence[str]) -> list[str]:
    """obs_0, obs_1 and so on."""
    if role not in _WIDE_ROLES:
        return []
    found = (heading for heading in header if re.fullmatch(rf"{name}[_.]?\d+", normalize(heading)))
    return sorted(found, key=lambda heading: natural_key(normalize(heading)))


def _offer(name: str, header: Sequence[str]) -> str:
    named = [column for column in header if column]
    return suggest(name, named) or f" Its columns start with: {', '.join(c[:40] for c in named[:12])}."
