"""Which of a table's columns plays which role."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from corral.core.errors import InputError, suggest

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
}
_WIDE_ROLES = ("obs", "next_obs", "action")
_ALTERNATIVES = {"action_prob": "action_logp", "action_logp": "action_prob"}

_SHARING_ROLES = ("obs", "next_obs", "cluster")  # Their columns keep any role of their own, such as t.

Columns = Mapping[str, str | Sequence[str] | None]


def normalize(name: str) -> str:
    """The form in which headings are compared: `Action Prob` is `action_prob`."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


class ColumnRoles:
    def __init__(self, columns: Columns, targets: Sequence[str]) -> None:
        """`columns` is the user's own mapping. Each of `targets` is a column, and a role of its own."""
        self._given: dict[str, list[str]] = {}
        for role, names in columns.items():
            if normalize(role) not in NAMES:
                hint = suggest(role, NAMES) or f" The roles are: {', '.join(NAMES)}."
                raise InputError(f"Unknown role '{role}' for a column.{hint}")
            listed = [names] if isinstance(names, str) else names or []
            self._given[normalize(role)] = [name for name in listed if name]
        self._given |= {target_role(name): [name] for name in targets}

    def is_header(self, cells: Sequence[str]) -> bool:
        reward_names = set(map(normalize, self._given.get("reward", NAMES["reward"])))
        return any(normalize(cell) in reward_names for cell in cells)

    def assign(self, header: Sequence[str], source: str) -> dict[str, list[str]]:
        """The columns of each role that `header` fills."""
        found = {
            role: [column for name in names for column in _given(role, name, header, source)]
            for role, names in self._given.items()
        }
        taken = {
            column for role, columns in found.items() if role not in _SHARING_ROLES for column in columns
        }
        free = [column for column in header if column not in taken]
        for role, names in NAMES.items():
            if role not in self._given and _ALTERNATIVES.get(role) not in self._given:
                # A target's column may be the logged policy's own.
                usual = header if role in _ALTERNATIVES else free
                matches = (_named(name, usual, source) or _numbered(role, name, usual) for name in names)
                found[role] = next(filter(None, matches), [])
        for role, columns in found.items():
            if len(columns) > 1 and role not in _WIDE_ROLES:
                raise InputError(f"{source}: {role} is one column, not {', '.join(columns)}.")
        if not any(header):
            raise InputError(f"{source} is empty.")
        if not found.get("reward"):
            hint = _offer("reward", header)
            raise InputError(f"{source} has no column 'reward'. Name it with --column reward=NAME.{hint}")
        return {role: columns for role, columns in found.items() if columns}


def target_role(column: str) -> str:
    return f"target {column}"


def _given(role: str, name: str, header: Sequence[str], source: str) -> list[str]:
    if found := _named(name, header, source):
        return found
    if "," in name:
        return [column for part in name.split(",") for column in _given(role, part, header, source)]
    if found := [column for column in header if fnmatchcase(normalize(column), normalize(name))]:
        return sorted(found, key=_natural_key)
    raise InputError(f"{source} has no column '{name}' for the {role.split()[0]}.{_offer(name, header)}")


def _named(name: str, header: Sequence[str], source: str) -> list[str]:
    alike = [column for column in header if normalize(column) == normalize(name)]
    alike = [column for column in alike if column == name] or alike
    if len(alike) > 1:
        raise InputError(f"{source} has two columns named '{name}'. Rename one.")
    return alike


def _numbered(role: str, name: str, header: Sequence[str]) -> list[str]:
    """obs_0, obs_1 and so on."""
    if role not in _WIDE_ROLES:
        return []
    pattern = rf"{name}[_.]?\d+"
    return sorted((column for column in header if re.fullmatch(pattern, normalize(column))), key=_natural_key)


def _natural_key(name: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", normalize(name))]


def _offer(name: str, header: Sequence[str]) -> str:
    named = [column for column in header if column]
    return suggest(name, named) or f" Its columns start with: {', '.join(c[:40] for c in named[:12])}."
