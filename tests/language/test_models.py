"""Unusual architectures, adapters as models, exported precision, and what a GPU would need."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny import START, make_model, plain_log_probs, plain_sample, small
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

import corral
from corral import InputError
from corral.language.generate.base import Request
from corral.language.model.rows import Row
from corral.runtime import ranks


@pytest.mark.parametrize("architecture", ["rwkv", "xlstm", "recurrent_gemma", "mistral"])
def test_a_row_is_sampled_in_a_batch_as_it_is_alone(model_of, architecture):
    policy = small(model_of(architecture)).build().policy
    prompts = [[START, 5, 6, 7, 8, 9, 10], [START, 11], [START, 20, 21], [START, 22, 23]]
    requests = [Request(prompts[seed // 2], seed, 5) for seed in range(8)]
    expected = [plain_sample(policy.model, request, 1.0) for request in requests]
    assert [sample.tokens for sample in policy.generator.generate(requests, 1.0)] == expected
    assert policy.language_model.ignores_left_padding == (architecture == "mistral")


@pytest.mark.parametrize("model", [{}, {"bf16": True, "lora": 2}])
def test_a_cap_on_logits_takes_the_plain_path_however_small_they_are_at_first(llama, model_of, model):
    capped = small(model_of("nanochat")).replace(model=model).build().policy
    assert not capped.language_model.shares_prompts
    with torch.no_grad():
        capped.language_model.head.weight *= 30
        got = capped.language_model.read([Row([0, 5], [6, 7, 8])], 1.0).log_probs
        expected = plain_log_probs(capped.model, [0, 5], [6, 7, 8]).float()
    torch.testing.assert_close(got, expected, atol=0.2, rtol=0)
    assert small(llama).replace(model=model).build().policy.language_model.shares_prompts


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize("lora", [None, 3])
def test_an_adapters_folder_is_a_model(llama, lora):
    def log_probs(module):
        return plain_log_probs(module, [0, 4], [5, 6]).detach()

    first = corral.train(small(llama, lr=0.02, stop={"steps": 1}).replace(model={"lora": 2}))
    corral.export(first, "adapter")
    config = small("adapter", kl_coef=0.1, stop={"steps": 1}).replace(model={"lora": lora})
    start = log_probs(config.build().policy.model)
    torch.testing.assert_close(start, log_probs(corral.load_policy(first).model))
    assert (start - log_probs(AutoModelForCausalLM.from_pretrained(llama))).abs().max() > 0.01

    second = corral.train(config)
    end = log_probs(corral.load_policy(second).model)
    assert second.metrics()[0]["kl_loss"] == pytest.approx(0, abs=1e-8) and not torch.allclose(start, end)
    corral.export(second, "whole", merge_lora=bool(lora))
    torch.testing.assert_close(log_probs(AutoModelForCausalLM.from_pretrained("whole")), end)
    if lora:
        with pytest.raises(InputError, match="Add --merge-lora"):
            corral.export(second, "stacked")

    file = Path("adapter/adapter_config.json")
    settings = json.loads(file.read_text())
    for change, message in (
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "runs code"),
        ({"base_model_name_or_path": "/absent/base"}, "the base model in .*adapter_config.json"),
        ({"target_modules": [*settings["target_modules"], "embed_tokens"]}, "cannot load"),
    ):
        file.write_text(json.dumps(settings | change))
        with pytest.raises(InputError, match=message):
            config.build()


@pytest.mark.parametrize(
    ("stored", "model", "exported"),
    [
        (torch.bfloat16, {}, torch.bfloat16),
        (torch.bfloat16, {"lora": 2}, torch.bfloat16),
        (torch.float32, {"bf16": True}, torch.bfloat16),
        (torch.float32, {}, torch.float32),
    ],
)
def test_a_bfloat16_model_exports_in_bfloat16(stored, model, exported):
    base = make_model("base", "llama")
    AutoModelForCausalLM.from_pretrained(base, dtype=stored).save_pretrained(base)
    run = corral.train(small(base, stop={"steps": 1}, max_new_tokens=2).replace(model=model))
    corral.export(run, "out", merge_lora="lora" in model)
    assert {weight.dtype for weight in load_file("out/model.safetensors").values()} == {exported}
    assert AutoModelForCausalLM.from_pretrained("out").dtype == exported


def test_attention_asks_only_for_what_cudas_memory_efficient_kernel_has(llama):
    heads = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                heads.append({part.shape[1] for part in args[:3]})
            return function(*args, **kwargs or {})

    trainer = small(llama).build()  # Four query heads share two key heads.
    with Watching():
        trainer.step()
    assert {4} in heads and all(len(counts) == 1 for counts in heads)


def test_ranks_may_not_share_a_gpu():
    ranks.refuse_shared_gpus(["GPU-a", "GPU-b"])
    with pytest.raises(InputError, match="Ranks 0, 2 have no GPU of their own"):
        ranks.refuse_shared_gpus(["GPU-a", "GPU-b", "GPU-a"])
