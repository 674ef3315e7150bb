"""A tiny chat model whose template knows tools, with a tool and a game for it."""

import random
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import corral

AGENTS = Path(__file__)
CALL = '{"name": "double", "arguments": {"n": '
WITH_TOOLS = (
    "{% for tool in tools or [] %}[{{ tool.function.description }}]{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<turn>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
WITHOUT_TOOLS = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<turn>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def make_tokenizer(template=WITH_TOOLS):
    vocabulary = {token: index for index, token in enumerate(["</s>", "<turn>", "<unk>", *string.printable])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, eos_token="<turn>", pad_token="</s>"
    )
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", CALL, "}}"])
    return tokenizer


def make_model(folder, template=WITH_TOOLS):
    tokenizer = make_tokenizer(template)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), eos_token_id=1, bos_token_id=None, max_position_embeddings=512, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def trained_model(folder):
    run = corral.train(teaching(make_model(folder / "base"), stop={"steps": 70}), folder / "run")
    return str(corral.export(run, folder / "model")[0])


def double(n: int) -> int:
    """Twice n."""
    return 2 * n


def problems():
    return [{"prompt": f"{n}{mark}", "answer": 2 * n} for n in range(5) for mark in "?!.;"]


def demonstrations():
    def chat(row):
        call = {"name": "double", "arguments": {"n": row["answer"] // 2}}
        return [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
            {"role": "tool", "name": "double", "content": str(row["answer"])},
            {"role": "assistant", "content": str(row["answer"])},
        ]

    return [{"messages": chat(row), "answer": row["answer"]} for row in problems()]


class Echo:
    """Pays for each digit that is said, over three moves."""

    def __init__(self, moves=3):
        self.moves = moves

    def reset(self, seed):
        self.rng = random.Random(seed)
        return f"{self.rng.randrange(10**6)}?"

    def step(self, text):
        self.moves -= 1
        return str(self.rng.randrange(10)), sum(map(str.isdigit, text)), self.moves == 0


QUIET = {"threads": 1, "eval": {"episodes": 0}, "log": {"progress": False}}


def teaching(model, /, **changes):
    data = {"path": f"{AGENTS}:demonstrations", "holdout": 4}
    config = corral.SFTConfig(model=model, data=data, tools=[f"{AGENTS}:double"], lr=1e-2, **QUIET)
    return config.replace(**changes)


def calling(model, algorithm="grpo", /, **changes):
    return corral.load_config(
        algorithm,
        model=model,
        data={"path": f"{AGENTS}:problems", "holdout": 4},
        tools=[f"{AGENTS}:double"],
        rewards="exact_match",
        prompts_per_step=4,
        group_size=6,
        max_new_tokens=120,
        lr=1e-3,
        stop={"steps": 2},
        **QUIET,
    ).replace(**changes)


def playing(model, algorithm="grpo", /, **changes):
    keys = {"environment": f"{AGENTS}:Echo", "prompts_per_step": 2, "group_size": 4, "max_new_tokens": 60}
    return corral.load_config(algorithm, model=model, stop={"steps": 2}, **keys | QUIET).replace(**changes)
