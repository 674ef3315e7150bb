"""A language model and a task that are small enough for the built-in suites, and need no download."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch

from corral.core.errors import require_extra

LETTERS = "abcd"


def setup(folder: Path) -> dict[str, Any]:
    """The overrides of a run in which a one-layer Llama learns to say a prompt's last letter twice."""
    require_extra("llm", "A language model's case")
    import transformers
    from tokenizers import Tokenizer, decoders, models

    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(["</s>", *LETTERS])}, []))
    backend.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.save_pretrained(folder / "tiny")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=1 + len(LETTERS), bos_token_id=0, eos_token_id=0, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "tiny")
    return {
        "model": str(folder / "tiny"),
        "data": {"path": f"{__name__}:prompts", "holdout": 132},
        "rewards": [f"{__name__}:echoes"],
        "max_new_tokens": 2,
        "threads": 1,
    }


def setup_demonstrations(folder: Path) -> dict[str, Any]:
    """The same, learned from the right answers."""
    return setup(folder) | {"data": {"path": f"{__name__}:demonstrations", "holdout": 132}}


def demonstrations() -> list[dict[str, str]]:
    return [row | {"completion": row["prompt"][-1] * 2} for row in prompts()]


def prompts() -> list[dict[str, str]]:
    return [{"prompt": "".join(letters)} for letters in product(LETTERS, repeat=5)]


def echoes(prompts: Sequence[str], completions: Sequence[str], **_: Any) -> list[float]:
    return [text.count(prompt[-1]) / 2 for prompt, text in zip(prompts, completions, strict=True)]
