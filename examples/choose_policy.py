"""Decide between two policies from a CSV of logs, which this first simulates. As a command:

corral ope offers.csv --policy choose_policy.py:always_coupon --policy choose_policy.py:coupon_if_new \
    --column obs=visits --column action=offer --column reward=profit --column action_prob=chance
"""

from pathlib import Path

import numpy as np

import corral


def always_coupon(visits: np.ndarray) -> dict[str, np.ndarray]:
    return {"coupon": np.ones(len(visits))}


def coupon_if_new(visits: np.ndarray) -> dict[str, np.ndarray]:
    return {"coupon": visits < 3, "nothing": visits >= 3}


def simulate(file: Path, rows: int = 5_000) -> None:
    """A sale brings 10, less 4 for a coupon. Only new visitors need one to buy."""
    rng, lines = np.random.default_rng(0), ["visits,offer,profit,chance"]
    for visits in rng.integers(10, size=rows):
        has_coupon = rng.random() < 0.3
        buys = rng.random() < (0.5 if has_coupon or visits >= 3 else 0.05)
        offer, chance = ("coupon", 0.3) if has_coupon else ("nothing", 0.7)
        lines.append(f"{visits},{offer},{buys * (10 - 4 * has_coupon)},{chance}")
    file.write_text("\n".join(lines))


if __name__ == "__main__":
    simulate(logs := Path("offers.csv"))
    columns = {"obs": "visits", "action": "offer", "reward": "profit", "action_prob": "chance"}
    for result in corral.rank(logs, [always_coupon, coupon_if_new], columns=columns).targets:
        print(f"{result.target}: {result.verdict}. {result.explanation}")
