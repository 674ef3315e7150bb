"""Tiny models of real architectures with a real tokenizer, and rewards for them."""

import json
import os
import socket
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, processors

from corral import load_config

TINY = Path(__file__)
CHARACTERS = string.ascii_lowercase + string.digits + " ?+:\n"
START, END, TURN_END = 0, 1, 2
CHAT = (
    "<s>{% for m in messages %}{{ m.role }}:{{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 24, "initializer_range": 0.3}
HEADS = {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
    "attention_dropout": 0.3,
}
ARCHITECTURES = {
    "llama": {**SIZES, **HEADS, "tie_word_embeddings": True},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 96, "initializer_range": 0.3},
    "qwen2": {**SIZES, **HEADS},
    # These three cannot share a prompt: a window, scaled logits, and positions inside attention.
    "mistral": {**SIZES, **HEADS, "sliding_window": 9},
    "granite": {**SIZES, **HEADS, "logits_scaling": 3.0},
    "bloom": {"hidden_size": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.3},
    "nanochat": {**SIZES, **HEADS, "final_logit_softcapping": 15.0},
    # Recurrent layers, which read padding.
    "rwkv": {"hidden_size": 16, "num_hidden_layers": 2, "context_length": 96},
    "xlstm": {"hidden_size": 128, "num_hidden_layers": 1, "num_heads": 2, "chunk_size": 4},
    "recurrent_gemma": {**SIZES, "num_hidden_layers": 3, "num_attention_heads": 2, "lru_width": 16},
}


def make_model(folder, architecture, auto=transformers.AutoModelForCausalLM, **settings):
    """Its padding token is its end token, and it has a second end token, as chat models do."""
    vocabulary = {token: index for index, token in enumerate(["<s>", "</s>", "<turn>", "<unk>", *CHARACTERS])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    special = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "</s>",
        "extra_special_tokens": ["<turn>"],
    }
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=CHAT, **special
    ).save_pretrained(folder)
    ids = {"vocab_size": len(vocabulary), "bos_token_id": START, "eos_token_id": END, "pad_token_id": None}
    torch.manual_seed(0)
    model = auto.from_config(
        transformers.AutoConfig.for_model(architecture, **ARCHITECTURES[architecture] | ids | settings)
    )
    if model.can_generate():
        model.get_output_embeddings().weight.data *= 0.3  # Flat enough for rows to end at many lengths.
        model.generation_config.update(eos_token_id=[END, TURN_END], repetition_penalty=5.0)
    model.save_pretrained(folder)
    return str(folder)


def rows():
    return [{"prompt": f"{'why ' * (n % 4)}{n}?", "answer": n} for n in range(20)]


def vowels(completions, **_):
    texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
    return [sum(map(text.count, "aeiou")) / 6 + len(text) / 100 for text in texts]


def only_even(completions, answer):
    """Equal rewards, and so no gradient, for the odd rows."""
    return [0.35 if n % 2 else score for n, score in zip(answer, vowels(completions), strict=True)]


def fragile(completions, answer, trainer_state, fail_at=None):
    if trainer_state.global_step == fail_at and max(answer) >= 0:
        raise ValueError("the judge fell over")
    return vowels(completions)


def small(model, algorithm="grpo", /, **changes):
    """Three steps of 4 prompts x 4 completions of up to 12 tokens."""
    return load_config(
        algorithm,
        model=model,
        data={"path": f"{TINY}:rows", "holdout": 8},
        rewards=[f"{TINY}:vowels"],
        prompts_per_step=4,
        group_size=4,
        max_new_tokens=12,
        lr=1e-3,
        threads=1,
        stop={"steps": 3},
        eval={"episodes": 0},
        log={"progress": False},
    ).replace(**changes)


def plain_log_probs(module, prompt, tokens, temperature=1.0):
    """One row alone, through the model's own forward pass."""
    logits = module(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens]


def plain_sample(module, request, temperature):
    """No cache, no batch, and none of the model's own generation settings."""
    tokens = []
    for uniform in np.random.default_rng(request.seed).random(request.limit, np.float32):
        logits = (
            module(torch.tensor([[*request.prompt, *request.history, *tokens]]), use_cache=False)
            .logits[0, -1]
            .detach()
            .double()
        )
        tokens.append(int(((logits / temperature).softmax(-1).cumsum(-1) <= uniform).sum()))
        if tokens[-1] in (END, TURN_END):
            break
    return tokens


def weights(policy):
    return torch.cat([weight.flatten() for weight in policy.state_dict()["weights"].values()])


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    return subprocess.Popen(
        [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
