"""A sequence classifier as a reward."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from corral.core.errors import InputError
from corral.language.data.prompts import Content
from corral.language.model.loading import load_model, load_tokenizer


class RewardModel:
    """Scores the prompt and the completion together: its one logit, or that of `label`."""

    def __init__(self, name: str, device: torch.device, arguments: Mapping[str, Any]) -> None:
        self._tokenizer = load_tokenizer(name, "rewards")
        self._model = load_model(name, kind="SequenceClassification", key="rewards").to(device)
        self._output = output_index(name, self._model.config, arguments)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        # One text at a time: classifiers differ in how they treat padding.
        return [self._score(prompt + rest) for prompt, rest in zip(prompts, completions, strict=True)]

    def _score(self, content: Content) -> float:
        tokenizer = self._tokenizer
        if isinstance(content, str):
            tokens = tokenizer.encode(content, verbose=False)
        elif tokenizer.chat_template:
            text = tokenizer.apply_chat_template(content, tokenize=False)
            tokens = tokenizer.encode(text, add_special_tokens=False)
        else:
            tokens = tokenizer.encode("\n".join(message["content"] for message in content), verbose=False)
        limit = getattr(self._model.config, "max_position_embeddings", None)
        if limit and len(tokens) > limit:
            raise ValueError(
                f"the text has {len(tokens):,} tokens, and the reward model reads at most {limit:,}"
            )
        return self._model(torch.tensor([tokens], device=self._model.device)).logits[0, self._output].item()


def output_index(name: str, config: Any, arguments: Mapping[str, Any]) -> int:
    """Which of the classifier's logits is the reward."""
    if unknown := [argument for argument in arguments if argument != "label"]:
        raise InputError(f"A reward model's only argument is label, not {', '.join(unknown)}.")
    label = arguments.get("label")
    labels = {str(text): index for index, text in config.id2label.items()}
    if str(label) not in labels and (label is not None or len(labels) > 1):
        raise InputError(
            f"Give the reward model {name} `kwargs: {{label: NAME}}`, one of: {', '.join(labels)}."
        )
    return labels.get(str(label), 0)
