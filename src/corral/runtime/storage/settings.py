"""Telling whether two runs, or two searches, were set up alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from corral.core.section import flattened


class Settings(NamedTuple):
    values: Mapping[str, Any]
    """A config, as plain data."""
    digests: Mapping[str, str]
    """By key, those of the code and data that it names. A file may move, but not change."""

    def differences(self, other: "Settings") -> str:
        """In words. Empty if there are none."""
        ours, theirs = dict(flattened(self.values)), dict(flattened(other.values))
        found = []
        for key in {**ours, **theirs, **self.digests}:
            left, right = repr(ours.get(key)), repr(theirs.get(key))
            if key in self.digests and key in other.digests:
                is_same = self.digests[key] == other.digests[key]
            else:
                is_same = left == right
            if not is_same:
                found.append(f"{key} (its code or data)" if left == right else f"{key} ({left} and {right})")
        return ", ".join(found)
