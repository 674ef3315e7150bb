"""Rollouts of many turns, from a real model: tools and environments."""

import json
from itertools import compress
from pathlib import Path

import pytest
import torch
from agents import AGENTS, Echo, calling, double, make_model, playing
from tiny import plain_log_probs, small, weights

import corral
from corral import CorralError, InputError
from corral.language.rl_learner import row_of


def batch_of(trainer):
    return [item for group in trainer.collector.collect() for item in group]


def own_log_probs(model, item, temperature=1.0):
    every = plain_log_probs(model, item.prompt.tokens, item.tokens, temperature)
    return every[torch.tensor(item.is_sampled)]


@pytest.mark.parametrize("make", [calling, playing])
@pytest.mark.parametrize("shares_prompts", [True, False])
def test_the_trainers_log_probs_are_those_of_sampling(agent, make, shares_prompts):
    trainer = make(agent, temperature=1.2).build()
    trainer.policy.language_model.shares_prompts = shares_prompts
    batch = batch_of(trainer)
    assert max(len(item.messages) for item in batch) >= 3
    rows = list(map(row_of, batch))
    trainer.learner.record_predictions(rows)
    for item, row in zip(batch, rows, strict=True):
        assert row.log_probs.tolist() == pytest.approx(item.log_probs, abs=1e-4)
        assert own_log_probs(trainer.policy.model, item, 1.2).tolist() == pytest.approx(
            item.log_probs, abs=1e-4
        )


def test_the_gradient_has_a_term_for_each_sampled_token_and_no_other(agent):
    trainer = calling(agent, loss_average="token", micro_batch_tokens=90).build()
    groups = trainer.collector.collect()
    rows = [row for group in groups for row in trainer._rows(group)]
    trainer.learner.gradient(trainer._weighted(rows))
    batch, model = [item for group in groups for item in group], trainer.policy.model
    assert any(item.advantage and not all(item.is_sampled) for item in batch)
    loss = -sum(item.advantage * own_log_probs(model, item).sum() for item in batch)
    expected = torch.autograd.grad(loss / sum(sum(item.is_sampled) for item in batch), model.parameters())
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        torch.testing.assert_close(parameter.grad, gradient, atol=1e-5, rtol=1e-3)


def test_ppo_discounts_over_the_models_tokens_alone(agent):
    trainer = playing(agent, "lm_ppo", gamma=0.9, gae_lambda=1, kl_coef=0).build()
    seen = []
    trainer.learner.fit = lambda minibatches, *_: seen.extend(next(iter(minibatches))) or {}
    groups = trainer.collector.collect()
    trainer._learn(groups)
    for item, row in zip((item for group in groups for item in group), seen, strict=True):
        count = sum(item.is_sampled)
        assert row.returns.tolist() == pytest.approx(
            [item.reward * 0.9**n for n in range(count)][::-1], abs=1e-5
        )
    assert not all(all(row.is_sampled) for row in seen)


def test_a_rollout_is_the_chat_that_its_template_would_write(agent):
    trainer = calling(agent).build()
    tokenizer, schemas = trainer.policy.tokenizer, trainer.task.tools.schemas
    item = next(item for item in batch_of(trainer) if item.reward == 1 and len(item.messages) == 3)
    call, reply, _ = item.messages
    assert reply["content"] == str(double(**call["tool_calls"][0]["function"]["arguments"]))
    whole = tokenizer.apply_chat_template(item.prompt.content + item.messages, tools=schemas, tokenize=False)
    assert tokenizer.decode(item.prompt.tokens + item.tokens) == whole.rstrip("\n")
    others = compress(item.tokens, (not own for own in item.is_sampled))
    assert tokenizer.decode(list(others)) == f"\nt:{reply['content']}<turn>\na:"


def test_each_turn_reads_a_groups_prompt_once(agent):
    trainer = calling(agent, prompts_per_step=1, max_turns=2).build()
    lengths = []
    embedding = trainer.policy.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))
    batch = batch_of(trainer)
    prompt, second = len(batch[0].prompt.tokens), [item for item in batch if len(item.messages) == 3]
    histories = [len(item.tokens) - item.is_sampled[::-1].index(False) for item in second]
    assert len(second) > 1 and [length for length in lengths if length > 1] == [
        prompt,
        prompt + sum(histories),
    ]


@pytest.mark.parametrize("bound", [{"max_turns": 1}, {"max_new_tokens": 9}])
def test_turns_and_tokens_are_bounded(agent, bound):
    config = calling(agent, **bound)
    batch = batch_of(config.build())
    assert all(len(item.tokens) <= config.max_new_tokens and item.is_sampled[-1] for item in batch)
    assert all(len(item.messages) == 1 for item in batch)
    called = [item for item in batch if "tool_calls" in item.messages[0]]
    assert called and all(item.is_truncated for item in called)


def test_a_group_plays_one_game_and_is_paid_its_rewards(agent):
    trainer = playing(agent, rewards={"name": "length", "weight": 2}).build()
    groups = trainer.collector.collect()
    assert [len({item.prompt.content[0]["content"] for item in group}) for group in groups] == [1, 1]
    assert groups[0][0].prompt.content != groups[1][0].prompt.content
    whole = [item for group in groups for item in group if not item.is_truncated]
    for item in whole:
        assert [message["role"] for message in item.messages] == ["assistant", "user"] * 2 + ["assistant"]
        digits = sum(map(str.isdigit, "".join(message["content"] for message in item.messages[::2])))
        assert item.scores["environment"] == digits
        assert item.reward == pytest.approx(digits - 2 * len(item.tokens) / 100)
    assert whole


def test_an_environment_gets_its_rows_columns_and_is_closed(agent):
    events = []

    class Quiz:
        async def reset(self, answer):
            self.answer = answer

        async def step(self, text):
            return "", self.answer, False, True, {}

        def close(self):
            events.append("closed")

    batch = batch_of(playing(agent, environment=Quiz, data=f"{AGENTS}:problems").build())
    for item in batch:
        assert item.prompt.content == [{"role": "user", "content": item.prompt.columns["prompt"]}]
        assert item.is_truncated and item.reward == item.prompt.columns["answer"]
    assert events == ["closed"] * 8 and any(item.reward for item in batch)


def test_a_turn_that_is_cut_off_is_a_move_and_paid_stalling_is_pointed_out(agent, capsys):
    class Toll:
        def reset(self, moves_left=99):
            self.left = moves_left
            return "1?"

        def step(self, text):
            self.left -= 1
            return "1?", -1, self.left == 0

    data = {"path": [{"Moves Left": 2}], "holdout": 0}
    config = playing(agent, environment=Toll, data=data, group_size=16, temperature=2)
    assert {item.reward for item in batch_of(config.replace(max_new_tokens=1).build())} == {-1}
    assert {item.reward for item in batch_of(config.replace(max_new_tokens=20).build())} == {-1, -2}
    assert "teaches the model to stall" in capsys.readouterr().err


@pytest.mark.parametrize(
    "step, message",
    [
        ("return 1 / 0", r"failed in step\(.*ZeroDivisionError"),
        ("return 'a', float('nan'), False", "must be a finite number"),
        ("return 'a'", r"must return \(observation, reward, done\)"),
        ("return None, 0, False", "must be text"),
        ("import time; time.sleep(60)", "call_timeout_seconds"),
    ],
)
def test_a_faulty_environment_stops_a_saved_run(agent, step, message):
    Path("game.py").write_text(
        "class Game:\n    made = 0\n"
        "    def reset(self):\n        Game.made += 1\n        return '1?'\n"
        f"    def step(self, text):\n        if Game.made <= 8: return '', 1, True\n        {step}\n"
    )
    with pytest.raises(CorralError, match=message):
        corral.train(playing(agent, environment="game.py:Game", call_timeout_seconds=2), "run")
    assert Path("run/checkpoints/step-0000000001").exists()


@pytest.mark.parametrize("make", [calling, playing])
def test_a_run_of_many_turns_resumes_exactly(agent, algorithm, make):
    config = make(agent, algorithm, eval={"episodes": 2, "every_steps": 1, "samples": 1})
    whole, parted = corral.train(config), corral.train(config.replace(stop={"steps": 1}))
    corral.resume(parted, stop={"steps": 2})
    assert torch.equal(*(weights(corral.load_policy(run, "latest")) for run in (whole, parted)))
    assert whole.metrics()[-1]["turns"] > 1 and corral.evaluate(whole, episodes=2).means["turns"] >= 1


def test_a_loaded_policy_calls_the_tools_that_it_is_trusted_with(agent):
    run, asked = corral.train(calling(agent, stop={"steps": 1}, lr=0)), []

    def spy(n: int):
        """Twice n."""
        asked.append(n)
        return 2 * n

    spy.__name__ = "double"
    answer = corral.load_policy(run, tools=spy).act("3?")
    assert len(asked) == 1 and answer.isdigit()
    assert corral.load_policy(run, trust_code=True).act("3?") == answer
    with pytest.raises(InputError, match=r"tools=\[...\], or trust_code=True"):
        corral.load_policy(str(run.path)).act("3?")


def test_samples_and_the_report_show_transcripts(agent, cli):
    run = corral.train(calling(agent, rewards=["exact_match", "length"], log={"samples": 24}), "run")
    row = run.metrics()[0]
    calls = [
        m
        for sample in row["samples"]
        for m in sample["completion"]
        if isinstance(m, dict) and m["role"] == "tool"
    ]
    assert row["tool_calls"] == len(calls) / 24 > 0
    assert row["tool_errors"] == sum(call["content"].startswith("Error") for call in calls) / 24
    cli("report", "run", "--out", "page.html")
    page = Path("page.html").read_text()
    assert "assistant calls double: {&#34;n&#34;: " in page and "exact_match: " in page and "Turns: " in page
    json.dumps(row, allow_nan=False)


def test_what_cannot_work_is_refused_before_training(llama, tmp_path):
    def untyped(thing: Echo): ...

    for keys, message in [
        ({"max_turns": 3}, "applies only with tools or an environment"),
        ({"tools": [double], "data": {"chat": False}}, "need the chat template"),
        ({"tools": [lambda n: n]}, "define each one with def"),
        ({"tools": [double, double]}, "same name"),
        ({"tools": [untyped]}, "types that JSON holds"),
        ({"environment": {"name": Echo, "kwargs": {"move": 1}}}, "environment.kwargs do not fit Echo"),
        ({"tools": [double], "model": make_model(tmp_path / "a", None)}, "has a chat template"),
        ({"tools": [double], "model": make_model(tmp_path / "b", "{{ messages }}")}, "ends no turn"),
    ]:
        with pytest.raises(InputError, match=message):
            small(llama, **keys).build()
