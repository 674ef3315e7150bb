"""Leaving out the episodes that a BC or IQL run was trained or chosen on, which would flatter it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from corral.core.errors import InputError
from corral.data.logs import Logs
from corral.ope.targets.candidates import Candidate

_MOST_SHARED = 0.1


def leave_out_seen(logs: Logs, candidates: Sequence[Candidate]) -> Logs:
    """For every candidate alike, so that they are compared on the same episodes."""
    learners = [candidate for candidate in candidates if getattr(candidate.policy, "seen", None)]
    is_seen, notes, warnings = np.zeros(len(logs.episodes), bool), list(logs.notes), list(logs.warnings)
    for name, policy in learners:
        fingerprints = policy.fingerprints_in(logs, name)
        for match in (earlier.find(fingerprints) for earlier in policy.seen):
            is_seen |= match.is_seen
            if match.overlaps is not False:
                messages, hold = (warnings, "hold") if match.overlaps else (notes, "may hold")
                messages.append(
                    f"These logs {hold} episodes that {name} learned from, and their rows repeat too often "
                    "to tell which. Give its whole file in the first order, and those are left out."
                )
    names, clusters = ", ".join(name for name, _ in learners), logs.episodes.clusters
    if is_seen.all():
        raise InputError(
            f"Every episode of these logs was used to train or choose {names}, so none can judge. "
            "Give other logs, or train again with logs.test_share=0.25."
        )
    if is_seen.any():
        notes.append(
            f"{is_seen.sum():,} of {len(is_seen):,} episodes were used to train or choose {names}, "
            "and are left out."
        )
    elif learners:
        notes.append(f"No episode here is known as one that was used to train or choose {names}.")
    shared = np.count_nonzero(~is_seen & np.isin(clusters, clusters[is_seen]))
    if shared > _MOST_SHARED * np.count_nonzero(~is_seen):
        warnings.append(
            f"{shared:,} of the episodes that are left belong to clusters that training saw. Train with "
            f"logs.columns.cluster={logs.roles['cluster'][0]}, or give logs of other clusters."
        )
    return replace(logs.take(~is_seen) if is_seen.any() else logs, notes=notes, warnings=warnings)
