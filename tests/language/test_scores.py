"""What rewards are shown, how they are called, and which prompts a score comes from."""

import asyncio
import json
from pathlib import Path

import pytest
import transformers
from tiny import END, TINY, make_model, rows, small, write_lines

import corral
from corral import CorralError, InputError
from corral.runtime.storage import files

ASKED = []


def noting(answer):
    ASKED.extend(answer)
    return [1] * len(answer)


def asked_by(call, *arguments, **options):
    ASKED.clear()
    call(*arguments, **options)
    return set(ASKED)


def test_rewards_see_special_tags_but_no_end_or_padding(tmp_path):
    model = make_model(tmp_path / "model", "llama", vocab_size=47)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["</think>"], special_tokens=True)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(model)
    trainer = small(model, rewards={"name": "pattern", "kwargs": {"regex": "</think>"}}, group_size=8).build()
    tag, pad = tokenizer.convert_tokens_to_ids(["</think>", "<pad>"])
    assert trainer.policy.decode([4, tag, pad, 5, END]) == "a</think>b"
    batch = [item for group in trainer.collector.collect() for item in group]
    assert [item.reward for item in batch] == [tag in item.tokens for item in batch]
    assert {item.reward for item in batch} == {0, 1}


@pytest.mark.parametrize(("right", "shaping"), [(1, -0.1), (0, 1)])
def test_pass_at_k_follows_the_reward_that_means_right(llama, right, shaping, capfd):
    def correct(answer):
        return [right] * len(answer)

    config = small(llama, rewards=[correct, lambda answer: [shaping] * len(answer)])
    named = config.replace(eval={"pass_metric": "reward_correct"})
    outcomes = named.build().evaluate(3, 0)
    assert outcomes["pass@1"] == outcomes["pass@4"] == [right] * 3
    assert "pass_metric" not in capfd.readouterr().err and named.task_identities() != config.task_identities()
    config.build().evaluate(3, 0)
    assert "Set eval.pass_metric" in capfd.readouterr().err
    with pytest.raises(InputError, match="Did you mean 'reward_correct'"):
        config.replace(eval={"pass_metric": "correct"})


@pytest.mark.parametrize("others", [[], [lambda answer: [0] * len(answer)]])
def test_an_unscored_completion_does_not_pass(llama, others):
    rewards = [lambda answer: [1, None, None, None] * (len(answer) // 4), *others]
    outcomes = small(llama, rewards=rewards).build().evaluate(1, 0)
    assert [outcomes[f"pass@{k}"] for k in (1, 2, 4)] == [[0.25], [0.5], [1]]
    assert outcomes["unscored_fraction"] == [0.75]


def forget_history(run):
    """As checkpoints were before they kept one."""
    for folder in run.path.glob("checkpoints/step-*"):
        policy, manifest = folder / "policy.json", folder / "manifest.json"
        policy.write_text(policy.read_text().replace('"history"', '"unknown"'))
        values = json.loads(manifest.read_text())
        values["checksums"]["policy.json"] = files.checksum(policy)
        manifest.write_text(json.dumps(values))


@pytest.mark.parametrize("has_history", [True, False])
def test_a_checkpoint_is_scored_on_all_prompts_but_those_that_chose_it(llama, has_history):
    def problems(numbers):
        return [{"prompt": f"new {n}", "answer": n, "hint": "h"} for n in numbers]

    data = {"eval_path": write_lines("held.jsonl", problems(range(100, 112)))}
    config = small(llama, data=data, rewards=noting, eval={"episodes": 5, "samples": 1}, stop={"steps": 1})
    chose = asked_by(corral.train, config.replace(max_new_tokens=2), "run") - set(range(20))
    if not has_history:
        forget_history(corral.Run("run"))
    rest = set(range(100, 112)) - chose
    assert len(chose) == 5 and asked_by(corral.evaluate, "run") == rest
    assert asked_by(corral.evaluate, "run", episodes=50, eval={"episodes": 1}) == rest
    new = {"eval_path": write_lines("new.jsonl", problems(range(200, 230)))}
    assert asked_by(corral.evaluate, "run", data=new) == set(range(200, 230))
    both = {"eval_path": write_lines("both.jsonl", problems(range(100, 140)))}
    assert asked_by(corral.evaluate, "run", data=both) == set(range(100, 140)) - chose
    with pytest.raises(InputError, match="All 5 held-out prompts helped to choose"):
        corral.evaluate("run", data={"eval_path": write_lines("used.jsonl", problems(chose))})
    if has_history:
        write_lines("held.jsonl", problems(range(100, 140)))
        assert asked_by(corral.evaluate, "run") == set(range(100, 140)) - chose
        corral.resume("run", eval={"episodes": 0}, stop={"steps": 2})
        assert not asked_by(corral.evaluate, "run", checkpoint="latest") & chose


def test_another_template_or_holdout_does_not_hide_what_a_policy_has_seen(llama, capfd):
    data = {"path": write_lines("a.jsonl", [{**row, "hint": "h"} for row in rows()])}
    config = small(llama, data=data, rewards=noting, eval={"episodes": 4}, max_new_tokens=2)
    chose = {prompt.columns["answer"] for prompt in config.build().collector.prompts.for_selection(4)}
    run = corral.train(config)
    scored = asked_by(corral.evaluate, run, data={"template": "{prompt} {hint}", "holdout": 19})
    assert len(scored) >= 15 and not scored & chose
    assert "were trained on" in capfd.readouterr().err


def test_async_rewards_run_together_and_only_one_that_fails_is_called_again(llama):
    calls, has_begun = [], asyncio.Event()

    async def waiting(answer):
        calls.append("waiting")
        await asyncio.wait_for(has_begun.wait(), 2)
        return [1] * len(answer)

    async def flaky(answer):
        calls.append("flaky")
        has_begun.set()
        if calls.count("flaky") == 1:
            raise TimeoutError
        return [2] * len(answer)

    assert small(llama, rewards=[waiting, flaky]).build().step()["reward"] == 3
    assert calls == ["waiting", "flaky", "flaky"]


def test_a_judge_that_stays_down_is_tried_three_times(llama):
    sizes = []

    async def judge(answer):
        sizes.append(len(answer))
        raise RuntimeError("too many requests")

    with pytest.raises(CorralError, match=r"judge failed on the batch .*too many requests"):
        small(llama, rewards=[judge]).build().step()
    assert sizes == [16] * 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data=org/problems", "rewards=absent.py:reward"], "absent.py"),
        (["data=org/problems", "rewards={name: length, kwargs: {targt: 1}}"], "Did you mean 'target'"),
        (["data=org/problems", "rewards=pattern"], "needs 'regex'"),
        (["data=org/problems", "model=./absent"], "neither a folder nor a hub name"),
        (["data=org/problems", "data.eval_path=absent.jsonl"], "There is no file"),
        (["data=org/problems", "max_new_tokens=96"], "room for a prompt"),
        (["rewards={model: /absent/judge}"], "neither a folder nor a hub name"),
        (["model=."], "holds no weights"),
        (["model.lora={rank: 2, modules: [q_prj]}"], "Did you mean 'q_proj'"),
        (["data.max_prompt_tokens=1"], "20 of 20 prompts"),
        (["init_from=nothing"], "init_from:"),
        (["device=cuda:99"], "Use device=auto"),
        (["group_size=1e9"], "group_size must be at most"),
        (["group_size=[[0, 4], [9, 60000]]", "prompts_per_step=60000"], "group_size must be at most"),
        (["max_new_tokens=1e9"], "max_new_tokens must be at most"),
        (["epochs=1e9"], "epochs must be"),
    ],
)
def test_a_dry_run_checks_what_is_at_hand(llama, cli, overrides, message):
    Path("a.yaml").write_text(small(llama).to_yaml())
    outcome = cli("train", "a.yaml", *overrides, "--dry-run")
    assert outcome.status == 2 and message in outcome.err


def test_a_dry_run_says_what_it_skipped(llama, cli):
    rewards = f"rewards=[math_answer, '{TINY}:only_even']"
    outcome = cli("train", "grpo", "model=org/model", "data=org/problems", rewards, "--dry-run")
    assert outcome.status == 0
    assert "Not checked: the model org/model" in outcome.err and "the dataset org/problems" in outcome.err
    Path("a.yaml").write_text(small(llama).replace(model={"lora": 2}).to_yaml())
    outcome = cli("train", "a.yaml", "--dry-run")
    assert outcome.status == 0 and "Not checked" not in outcome.err
