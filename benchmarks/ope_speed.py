"""The time and memory of `corral ope` with the importance estimators, from launch to exit."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trials import MAX_RSS_UNITS_PER_MB


def write(file: Path, rows: int, length: int) -> None:
    """Episodes of `length` steps and users of 10 episodes, with the rows shuffled."""
    import numpy as np
    import polars as pl

    rng = np.random.default_rng(0)
    episode, t = np.divmod(rng.permutation(rows), length)
    columns = {"episode": episode, "t": t, "cluster": episode // 10, "terminated": t == length - 1}
    chances = {"action_prob": rng.uniform(0.4, 0.6, rows), "new": rng.uniform(0.4, 0.6, rows)}
    frame = pl.DataFrame(
        {**columns, "action": rng.integers(2, size=rows), "reward": rng.random(rows), **chances}
    )
    {".parquet": frame.write_parquet, ".csv": frame.write_csv, ".jsonl": frame.write_ndjson}[file.suffix](
        file
    )


if __name__ == "__main__":
    print("| Steps | Episode length | File | Seconds | Peak MB |\n|---|---|---|---|---|")
    cases = [(10**6, 1, "parquet"), *((10**6, 100, kind) for kind in ("parquet", "csv", "jsonl"))]
    for rows, length, kind in [*cases, (10**7, 1, "parquet"), (10**7, 100, "csv")]:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, f"logs.{kind}")
            # Elsewhere, because a child's peak memory starts from its parent's.
            (writer := multiprocessing.Process(target=write, args=(file, rows, length))).start()
            writer.join()
            command, started = (
                [sys.executable, "-m", "corral", "ope", file, "--target-column", "new"],
                time.time(),
            )
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            assert not status
            seconds, peak = time.time() - started, usage.ru_maxrss / MAX_RSS_UNITS_PER_MB
            print(f"| {rows:,} | {length} | {kind} | {seconds:.1f} | {peak:,.0f} |", flush=True)
