"""Supervised fine-tuning: the likelihood of what the assistant says in each demonstration."""

from collections.abc import Sequence

import torch

from corral.algorithms.sft.config import SFTConfig
from corral.core.protocols import Metrics, Outcomes
from corral.language.collector import PromptStream
from corral.language.data.prompt_set import Prompt
from corral.language.evaluation import PromptEvaluator
from corral.language.learner import LanguageLearner
from corral.language.model.rows import Row, TokenBatch, TokenPrediction, padded, weigh_tokens_alike
from corral.language.policy import LanguagePolicy
from corral.language.task import Task
from corral.runtime.algorithm import Algorithm
from corral.runtime.hardware import limit_threads
from corral.runtime.updates import LossTerms


class SFT(Algorithm):
    config_class = SFTConfig
    is_data_parallel = True
    config: SFTConfig
    policy: LanguagePolicy

    def __init__(self, config: SFTConfig) -> None:
        super().__init__(config)
        self.task = Task(config)
        self.collector = PromptStream(self, self.task)
        self.policy = LanguagePolicy.for_training(config, self.task.chat)
        self.learner = LanguageLearner(self)
        self.evaluator = _Evaluator(self, self.task)

    def step(self) -> Metrics:
        """One update, on the next batch of demonstrations."""
        lr = self.config.scheduled(self.config.lr, self.steps)
        prompts = list(self.collector.next_batch().values())
        rows = weigh_tokens_alike(list(map(_row, prompts)))
        with limit_threads(self.config.threads):
            learning = self.learner.fit([rows], lr)
        self.steps += 1
        tokens = sum(len(row.targets) for row in rows)
        return {
            "steps": self.steps,
            **learning,
            **self.collector.move_past(prompts),
            "tokens": tokens,
            "lr": lr,
        }

    def loss(self, batch: TokenBatch, prediction: TokenPrediction) -> LossTerms:
        """A term of [rows, tokens], or named ones, averaged by `batch.token_weights`, summed and logged."""
        return -prediction.log_probs

    def _predict(self, rows: Sequence[Row]) -> TokenPrediction:
        log_probs = padded(self.policy.language_model.read(rows, 1.0).log_probs, rows)
        return TokenPrediction(log_probs, torch.zeros_like(log_probs))


class _Evaluator(PromptEvaluator):
    def outcomes(self, prompts: Sequence[Prompt], seed: int) -> Outcomes:
        """Each demonstration's mean log-probability a token and, with rewards, the model's own attempts."""
        with limit_threads(self.config.threads):
            predictions = self._algorithm.learner.each_row(list(map(_row, prompts)), self._algorithm._predict)
        likelihoods = {"log_likelihood": [log_probs.mean().item() for log_probs, _ in predictions]}
        return {**likelihoods, **super().outcomes(prompts, seed)} if self.config.rewards else likelihoods


def _row(prompt: Prompt) -> Row:
    assert prompt.demonstration
    return Row(prompt.tokens, prompt.demonstration.tokens, is_sampled=prompt.demonstration.is_sampled)
