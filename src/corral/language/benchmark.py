"""Scoring a model as it is on a whole set of prompts, with no run and no training."""

from contextlib import closing
from pathlib import Path

import numpy as np

from corral.core.errors import InputError
from corral.core.log import log
from corral.core.protocols import Outcomes
from corral.language.config.base import LanguageConfig
from corral.language.evaluation import judge
from corral.language.policy import LanguagePolicy
from corral.language.task import Task
from corral.runtime import randomness, ranks
from corral.runtime.storage.policies import find_init_from, load_weights


def score_model(config: LanguageConfig, episodes: int | None, completions_file: Path | None) -> Outcomes:
    """On every row, or on `episodes` drawn at random."""
    if config.eval.metric not in config.sampled_metrics() or not config.is_rewarded():
        raise InputError("A model is scored by rewards. Give some, and one of them as eval.metric.")
    config = config.for_benchmark()
    ranks.join()
    start = find_init_from(config)
    with randomness.preserved_globals(), closing(Task(config)) as task:
        randomness.seed_globals(config.seed)
        policy = LanguagePolicy.for_training(config, task.chat)
        if start:
            load_weights(policy, start)
        prompts = task.prompts.training
        rows = sorted(np.random.default_rng(config.seed).permutation(len(prompts))[:episodes].tolist())
        jobs = [(prompts[row], (config.seed, "benchmark", row)) for row in rows]
        policy._history.warn_of_trained([prompt for prompt, _ in jobs], task.prompts.format)
        model = config.init_from or config.model.name
        log.info(f"Scoring {model} as it is, on {len(jobs):,} prompts x {config.eval.samples} completions")
        state = task.trainer_state(config, 0, 0)
        state.max_new_tokens = config.longest_completion()
        return judge(config, task, policy, jobs, state, completions_file)
