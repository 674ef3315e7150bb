"""Corral's loss and gradient against a plain computation: each row alone, through stock transformers."""

import copy
import statistics

import pytest
import torch
import transformers
from tiny import END, TINY, plain_log_probs, small

from corral import GRPO
from corral.functional.returns import group_advantages
from corral.language.model import causal as models
from corral.language.model.rows import Row

TEMPERATURE, LIMIT = 0.6, 12


def jolt(parameters, size):
    with torch.no_grad():
        for parameter in parameters:
            parameter += size * torch.randn_like(parameter) * parameter.requires_grad


def stock_copy(language_model):
    module = copy.deepcopy(language_model.module)
    for part in module.modules():
        vars(part).pop("forward", None)
    module.set_attn_implementation("eager")
    return module


def second_update(trainer):
    """Learn from one batch for two epochs. Returns it, the models at each update, and the last gradient."""
    jolt(
        trainer.learner.optimizer.param_groups[0]["params"], 0.03
    )  # Away from the reference, and LoRA away from 0.
    jolt(getattr(trainer, "_value_head", torch.nn.Identity()).parameters(), 0.1)
    seen, inner = [], trainer.learner.gradient

    def watching(rows):
        critic = getattr(trainer, "_critic", None)
        copies = (
            stock_copy(trainer.policy.language_model),
            critic and stock_copy(critic),
            copy.deepcopy(getattr(trainer, "_value_head", None)),
        )
        for part in filter(None, copies):
            part.zero_grad()
        metrics = inner(rows)
        seen.append((copies, metrics, torch.cat([p.grad.flatten() for p in trainer.learner.parameters()])))
        return metrics

    trainer.learner.gradient = watching
    groups = trainer.collector.collect()
    summary = trainer._learn(groups)
    (old, _, _), (new, metrics, gradient) = seen
    assert len({len(item.tokens) for group in groups for item in group}) > 2
    assert len({len(group[0].prompt.tokens) for group in groups}) > 1
    return groups, old, new, {**summary, **metrics}, gradient


def assert_gradient(loss, parts, gradient):
    parameters = [p for part in parts if part is not None for p in part.parameters() if p.requires_grad]
    expected = torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters, materialize_grads=True)])
    assert expected.norm() > 1e-3
    assert (gradient - expected).norm() < 1e-3 * expected.norm()


# centre on, divide by the deviation, average by, ratio of, clip below, clip above, overlong tokens
VARIANTS = {
    "grpo": ("all", True, "sequence", "token", 0.2, 0.2, 0),
    "dr_grpo": ("all", False, "constant", "token", 0.2, 0.2, 0),
    "dapo": ("all", True, "token", "token", 0.2, 0.28, 2),
    "gspo": ("all", True, "sequence", "sequence", 3e-4, 4e-4, 0),
    "rloo": ("others", False, "constant", "token", 0.2, 0.2, 0),
}
OPTIONS = {
    "plain": {},
    "kl": {"kl_coef": 0.5},
    "lora_kl": {"model": {"lora": 2}, "kl_coef": 0.5},
    "checkpointing": {"model": {"gradient_checkpointing": True}},
    "lora_checkpointing": {"model": {"lora": 2, "gradient_checkpointing": True}},
    "split_groups": {"micro_batch_tokens": 30},
    "a_row_at_a_time": {"micro_batch_tokens": 1},
}
CASES = [
    *(("llama", variant, option) for variant in VARIANTS for option in ("plain", "lora_kl", "split_groups")),
    *((name, "grpo", option) for name in ("llama", "gpt2") for option in OPTIONS),
    *((name, "dapo", "checkpointing") for name in ("qwen2", "mistral", "granite", "bloom")),
]


@pytest.mark.parametrize(("architecture", "variant", "option"), dict.fromkeys(CASES))
def test_grpo(model_of, architecture, variant, option, monkeypatch):
    monkeypatch.setattr(models, "MAX_LOGITS", 500)
    config = small(model_of(architecture), variant=variant, epochs=2, temperature=TEMPERATURE, lr=0.02)
    config = config.replace(
        rewards=f"{TINY}:only_even", prompts_per_step=8, sampling_rounds=1, **OPTIONS[option]
    )
    trainer = config.build()
    assert trainer.policy.language_model.shares_prompts == (architecture in ("llama", "gpt2", "qwen2"))
    groups, (old, *_), (new, *_), metrics, gradient = second_update(trainer)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model_of(architecture))

    centre, divide, average, ratio_of, low, high, overlong = VARIANTS[variant]
    rows, tokens = sum(map(len, groups)), sum(len(item.tokens) for group in groups for item in group)
    loss = clipped = 0
    for group in groups:
        rewards = [
            item.reward - (overlong and max(len(item.tokens) - LIMIT + overlong, 0) / overlong)
            for item in group
        ]
        for index, item in enumerate(group):
            peers = rewards if centre == "all" else rewards[:index] + rewards[index + 1 :]
            advantage = (rewards[index] - statistics.mean(peers)) / (
                statistics.stdev(rewards) + 1e-4 if divide else 1
            )
            now, then, at_first = (
                plain_log_probs(m, item.prompt.tokens, item.tokens, TEMPERATURE)
                for m in (new, old, reference)
            )
            change = now - then.detach()
            ratio = (change if ratio_of == "token" else change.mean().expand_as(change)).exp()
            losses = -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
            losses = losses + config.kl_coef * ((at_first - now).exp() - (at_first - now) - 1)
            loss += (
                losses.sum()
                / {"sequence": rows * len(now), "token": tokens, "constant": rows * LIMIT}[average]
            )
            clipped += ((ratio > 1 + high) | (ratio < 1 - low)).sum()
    assert clipped > 0
    assert metrics["skipped_rows"] or metrics["clip_fraction"] == pytest.approx(clipped.item() / tokens)
    assert (metrics["skipped_rows"] > 0) == (not config.kl_coef) or overlong
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5, rel=1e-3)
    assert_gradient(loss, [new], gradient)


@pytest.mark.parametrize("critic", ["head", "separate"])
@pytest.mark.parametrize(
    ("architecture", "option"),
    [("llama", "lora_kl"), ("llama", "split_groups"), ("gpt2", "checkpointing"), ("mistral", "kl")],
)
def test_ppo(model_of, architecture, option, critic):
    settings = {
        "gamma": 0.9,
        "gae_lambda": 0.8,
        "value_clip": 0.01,
        "value_coef": 0.7,
        "kl_coef": 0,
        "lr": 3e-3,
    }
    config = small(
        model_of(architecture), "lm_ppo", critic=critic, epochs=2, temperature=TEMPERATURE, **settings
    )
    config = config.replace(**OPTIONS[option])
    groups, old, new, metrics, gradient = second_update(config.build())
    reference = transformers.AutoModelForCausalLM.from_pretrained(model_of(architecture))

    def predict(parts, item):
        policy, critic, head = parts
        states = (critic or policy)(
            torch.tensor([item.prompt.tokens + item.tokens]), output_hidden_states=True
        )
        values = head(states.hidden_states[-1][0, len(item.prompt.tokens) - 1 : -1])[:, 0]
        return plain_log_probs(policy, item.prompt.tokens, item.tokens, TEMPERATURE), values

    columns = []
    for item in (item for group in groups for item in group):
        with torch.no_grad():
            then, old_values = predict(old, item)
            rewards = -config.kl_coef * (
                then - plain_log_probs(reference, item.prompt.tokens, item.tokens, TEMPERATURE)
            )
        rewards[-1] += item.reward
        errors = rewards + 0.9 * torch.cat([old_values[1:], torch.zeros(1)]) - old_values
        advantages = torch.stack(
            [sum(0.72**k * e for k, e in enumerate(errors[t:])) for t in range(len(errors))]
        )
        columns.append((then, old_values, advantages, *predict(new, item)))
    then, old_values, advantages, now, values = map(torch.cat, zip(*columns, strict=True))
    returns, whitened = (
        advantages + old_values,
        (advantages - advantages.mean()) / advantages.std(correction=0),
    )
    ratio, near = (now - then).exp(), old_values + (values - old_values).clamp(-0.01, 0.01)
    loss = -torch.minimum(ratio * whitened, ratio.clamp(0.8, 1.2) * whitened).mean()
    loss += 0.7 * torch.maximum((values - returns) ** 2, (near - returns) ** 2).mean()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5, rel=1e-3)
    assert metrics["clip_fraction"] == pytest.approx(((ratio - 1).abs() > 0.2).float().mean().item())
    assert metrics["kl"] == pytest.approx((ratio - 1 - ratio.log()).mean().item(), rel=1e-3)
    policy, critic, head = new
    trunk = critic and (critic.get_base_model() if hasattr(critic, "peft_config") else critic).base_model
    assert_gradient(loss, [policy, trunk, head], gradient)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mistral"])
def test_log_probs_are_the_same_alone_and_in_a_batch(model_of, architecture):
    trainer = small(model_of(architecture)).build()
    rows = [Row([0, 7, 8, 9, 9, 9], tokens) for tokens in ([5, END], [END], [6, 6, 6, 6])] + [
        Row([0], [END])
    ] * 2
    together = trainer._predict(rows).log_probs
    for row, got in zip(rows, together, strict=True):
        expected = plain_log_probs(trainer.policy.model, row.prompt, row.tokens)
        torch.testing.assert_close(got[: len(row.tokens)], expected)
        assert not got[len(row.tokens) :].any()


@pytest.mark.parametrize("changes", [{}, {"model": {"lora": 2}}, {"model": {"bf16": True}}])
def test_the_first_ratio_is_1_and_the_first_kl_is_0(model_of, algorithm, changes):
    config = small(model_of("gpt2"), algorithm, temperature=0.6, kl_coef=0.1, epochs=2, lr=0, **changes)
    metrics = config.build().step()
    assert metrics["kl"] < 1e-9 and abs(metrics.get("kl_loss", metrics["reference_kl"])) < 1e-6


def test_bf16_keeps_float32_weights_so_that_tiny_updates_land(llama):
    trainer = small(llama, **{"model.bf16": True}, lr=1e-6).build()
    norm = trainer.policy.model.model.norm.weight
    seen = []
    trainer.policy.model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits.dtype))
    trainer.step()
    assert set(seen) == {torch.bfloat16} and norm.dtype == torch.float32
    assert (norm - 1).abs().min() > 5e-7


def test_each_prompt_is_computed_once_and_skipped_rows_never(llama):
    trainer = small(llama, rewards=f"{TINY}:only_even", prompts_per_step=6).build()
    passes = []
    trainer.policy.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: passes.append(ids[0].numel())
    )
    groups = trainer.collector.collect()
    lengths = [len(item.tokens) for group in groups for item in group]
    prompt_tokens = sum(len(group[0].prompt.tokens) for group in groups)
    assert passes == [prompt_tokens, *(sum(n > step for n in lengths) for step in range(1, max(lengths)))]
    passes.clear()
    trainer._learn(groups)
    even = [group for group in groups if group[0].prompt.columns["answer"] % 2 == 0]
    assert 0 < len(even) < 6
    assert passes == [sum(len(g[0].prompt.tokens) + sum(len(item.tokens) - 1 for item in g) for g in even)]


def test_logits_are_never_held_for_the_whole_batch(llama, monkeypatch):
    monkeypatch.setattr(models, "MAX_LOGITS", 450)
    trainer, saved = small(llama).build(), []
    vocabulary = trainer.policy.model.config.vocab_size
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        trainer._predict([Row([0, 5], [6] * 30)] * 4)
    assert saved and not [shape for shape in saved if shape[-1:] == (vocabulary,)]


def test_an_edited_loss_sees_the_rows_that_would_be_skipped(llama):
    class Brief(GRPO):
        def loss(self, batch, prediction):
            return {**super().loss(batch, prediction), "likelihood": -prediction.log_probs}

    metrics = (
        small(llama, rewards=lambda completions: [1] * len(completions))
        .replace(algorithm=Brief)
        .build()
        .step()
    )
    assert metrics["skipped_rows"] == 0 and metrics["grad_norm"] > 0 and metrics["likelihood_loss"] > 1


def test_advantages_by_hand():
    def advantages(rewards, leave_one_out=False, normalize=False):
        return group_advantages(
            torch.tensor(rewards), leave_one_out=leave_one_out, normalize=normalize
        ).tolist()

    assert advantages([0.35] * 7, normalize=True) == [0] * 7
    assert advantages([1.0, 0, 0, 3]) == [0, -1, -1, 2]
    assert advantages([1.0, 0, 5], leave_one_out=True) == [-1.5, -3, 4.5]
    assert advantages([2.0, torch.nan, 4, 6], normalize=True) == pytest.approx([-1, 0, 0, 1], abs=1e-4)
    assert advantages([2.0, torch.nan]) == [0, 0]
