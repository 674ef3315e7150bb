"""From a CSV of logs to a better policy, with no simulator: learn one, and judge it beside a rule of thumb.

This first makes the logs up. They have no propensities, and some gaps. As commands:

corral train iql logs=offers.csv logs.columns.obs=visits,channel logs.columns.action=offer \
    logs.columns.reward=profit --out runs/offers
corral ope offers.csv --policy learned=runs/offers --policy rule=choose_policy.py:coupon_if_new \
    --estimate-propensities
"""

from pathlib import Path

import numpy as np
import pandas as pd

import corral


def coupon_if_new(visitors: pd.DataFrame) -> np.ndarray:
    return np.where(visitors["visits"] < 3, "coupon", "nothing")


def simulate(file: Path, rows: int = 20_000) -> None:
    """A sale brings 10, less 4 for a coupon. New visitors need one to buy, and so do those from an ad."""
    rng = np.random.default_rng(0)
    visits, channel = rng.integers(10, size=rows), rng.choice(["ad", "mail", "search", None], rows)
    has_coupon = rng.random(rows) < np.where(channel == "mail", 0.6, 0.3)
    is_reluctant = (visits < 3) | (channel == "ad")
    buys = rng.random(rows) < np.where(has_coupon | ~is_reluctant, 0.5, 0.05)
    offers = {"offer": np.where(has_coupon, "coupon", "nothing"), "profit": buys * (10 - 4 * has_coupon)}
    pd.DataFrame({"visits": visits, "channel": channel, **offers}).to_csv(file, index=False)


if __name__ == "__main__":
    simulate(logs := Path("offers.csv"))
    columns = {"obs": ["visits", "channel"], "action": "offer", "reward": "profit"}
    # It trains on 60% of the rows, and chooses its best checkpoint on 15%.
    run = corral.train(corral.IQLConfig(logs={"path": logs, "columns": columns}))
    # Both are judged on the other 25%, with the run's columns.
    print(corral.rank(logs, {"learned": run, "rule": coupon_if_new}, estimate_propensities=True))
    print("A regular who came by an ad gets:", corral.load_policy(run).act({"visits": 7, "channel": "ad"}))
