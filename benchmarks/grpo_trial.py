"""One timed GRPO trial, in its own process: grpo_trial.py LIBRARY PROMPTS THREADS STEPS OPTIONS_JSON.

The work: SmolLM2-135M-Instruct in float32, every weight trained, 2 prompts x 8 samples x 64 new tokens.
"""

import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

MODEL, PROMPTS_PER_STEP, GROUP_SIZE, NEW_TOKENS, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 8, 64, 1e-6
marks: list[float] = []
lengths: list[int] = []


def varied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs inside every group, so that no row can be skipped."""
    lengths.extend(map(len, completion_ids))
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def run_corral(prompts: list[dict[str, Any]], threads: int, steps: int, folder: str, **model: Any) -> None:
    import corral

    class Timer(corral.Callback):
        def on_step(self, row: dict[str, Any]) -> None:
            assert row["skipped_rows"] == 0
            marks.append(time.time())

    config = corral.GRPOConfig(
        model={"name": MODEL, **model},
        data={"path": lambda: prompts, "holdout": 0},
        rewards=[varied],
        prompts_per_step=PROMPTS_PER_STEP,
        group_size=GROUP_SIZE,
        max_new_tokens=NEW_TOKENS,
        lr=LR,
        device="cpu",
        threads=threads,
        stop={"steps": steps},
        eval={"episodes": 0},
    )
    corral.train(config, folder, callbacks=[Timer()])


def run_trl(prompts: list[dict[str, Any]], steps: int, folder: str, rows: int, **options: Any) -> None:
    """`rows` is the size of a micro-batch."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Timer(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            marks.append(time.time())

    settings = {
        "model_init_kwargs": {"dtype": "float32"},
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": PROMPTS_PER_STEP * GROUP_SIZE // rows,
        "num_generations": GROUP_SIZE,
        "max_completion_length": NEW_TOKENS,
        "learning_rate": LR,
        "loss_type": "grpo",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "max_steps": steps,
        "save_strategy": "no",
        "report_to": "none",
    }
    config = GRPOConfig(folder, **settings | options)
    GRPOTrainer(MODEL, varied, config, Dataset.from_list(prompts), callbacks=[Timer()]).train()


def main(library: str, file: str, threads: str, steps: str, options: str) -> None:
    # The libraries shuffle differently. With one batch of prompts, both do the same work at every step.
    lines = Path(file).read_text(encoding="utf-8").splitlines()[:PROMPTS_PER_STEP]
    prompts = [{"prompt": [{"role": "user", "content": json.loads(line)["question"]}]} for line in lines]
    with tempfile.TemporaryDirectory() as folder:
        if library == "corral":
            run_corral(prompts, int(threads), int(steps), folder, **json.loads(options))
        else:
            run_trl(prompts, int(steps), folder, **json.loads(options))
    seconds = median(later - earlier for earlier, later in pairwise(marks))
    print(
        json.dumps({"speed": 1 / seconds, "first_batch_at": marks[0], "length": sum(lengths) / len(lengths)})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
