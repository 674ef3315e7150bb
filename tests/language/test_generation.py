import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import END, START, TURN_END, make_model, plain_log_probs, plain_sample, small
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from corral import InputError
from corral.functional.tokens import pass_at_k, sample_tokens
from corral.language.data.prompts import encode
from corral.language.generate.base import Request


@pytest.mark.parametrize("budget", [1, 70, 10_000])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen2", "mistral", "bloom"])
def test_batched_generation_is_plain_sampling(model_of, architecture, budget):
    policy = small(model_of(architecture), generation_tokens=budget).build().policy
    prompts = [[START, 5, 6, 7, 8, 9, 10], [START], [START, 20, END]]
    histories = [()] * 8 + [(7, END, 8), (9,), (), (10, 11, 12, 13)] + [(), (5, 6)] * 3
    requests = [Request(prompts[seed // 6], seed, 14 - len(own), own) for seed, own in enumerate(histories)]
    samples = policy.generator.generate(requests, 1.3)
    for request, (tokens, log_probs) in zip(requests, samples, strict=True):
        assert tokens == plain_sample(policy.model, request, 1.3)
        expected = plain_log_probs(policy.model, [*request.prompt, *request.history], tokens, 1.3)
        assert log_probs == pytest.approx(expected.tolist(), abs=1e-4)
    assert len({len(sample.tokens) for sample in samples}) > 2


def test_every_end_token_stops_a_row_and_is_kept_for_training(llama):
    trainer = small(llama, prompts_per_step=12, group_size=8, temperature=2).build()
    batch = [item for group in trainer.collector.collect() for item in group]
    assert {item.tokens[-1] for item in batch if not item.is_truncated} == {END, TURN_END}
    assert not any({END, TURN_END} & set(item.tokens[:-1]) for item in batch)
    assert {len(item.tokens) for item in batch if item.is_truncated} == {12}


def test_the_start_token_is_there_exactly_once(llama):
    tokenizer = small(llama).build().policy.tokenizer
    for content in ("ab", "<s>ab", [{"role": "user", "content": "ab"}]):
        tokens = encode(tokenizer, content)
        assert tokens[0] == START and tokens.count(START) == 1
    assert tokenizer.decode(tokens) == "<s>user:ab<turn>assistant:"
    begun = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "so"}]
    assert tokenizer.decode(encode(tokenizer, begun)) == "<s>user:ab<turn>assistant:so"


def test_an_end_token_that_the_tokenizer_appends_is_left_out(llama):
    tokenizer = AutoTokenizer.from_pretrained(llama)
    ends = [("<s>", START), ("</s>", END)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A </s>", special_tokens=ends)
    assert tokenizer.decode(tokenizer.encode("ab")) == "<s>ab</s>"
    assert tokenizer.decode(encode(tokenizer, "ab")) == "<s>ab"


def test_longrope_limits_the_context_to_where_its_positions_hold(tmp_path):
    factors = {"short_factor": [1.0, 1.0], "long_factor": [2.0, 2.0], "factor": 3.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 32, "rope_theta": 1e4, **factors}
    with pytest.raises(InputError, match="in 32 tokens of context"):
        small(make_model(tmp_path, "llama", rope_parameters=rope), max_new_tokens=40).build()


def test_samples_follow_the_tempered_distribution():
    logits = torch.tensor([0.1, 0, 0.3, 0.6]).log().expand(1000, 4)
    quantiles = (torch.arange(1000) + 0.5) / 1000
    assert sample_tokens(logits, quantiles, 1).bincount().tolist() == [100, 0, 300, 600]
    assert sample_tokens(logits, quantiles, 0.5).bincount().tolist() == [22, 0, 195, 783]
    assert set(sample_tokens(logits, quantiles, 0).tolist()) == {3}


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.integers(1, 7))
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(passes, k):
    k = min(k, len(passes))
    expected = np.mean([any(subset) for subset in itertools.combinations(passes, k)])
    assert pass_at_k(len(passes), sum(passes), k) == pytest.approx(expected)
