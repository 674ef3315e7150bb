import json
import shutil
from itertools import compress
from pathlib import Path

import pandas
import pytest
import torch
from agents import AGENTS, CALL, WITHOUT_TOOLS, calling, demonstrations, make_model, problems, teaching
from tiny import END, weights, write_lines

import corral
from corral import InputError, SFTConfig, preflight
from corral.algorithms.sft.algorithm import _row

CHAT = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "b"},
    {"role": "user", "content": "c"},
    {"role": "assistant", "content": "d"},
]
ROLES = {"user": "human", "assistant": "gpt"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("base"))


def shown(model, path, tools=(), **data):
    """The first row's text, and that of its tokens which are trained on."""
    config = SFTConfig(
        model=model, data={"path": path, "holdout": 0, **data}, tools=tools, eval={"episodes": 0}
    )
    trainer = config.build()
    prompt, decode = trainer.collector.prompts.training[0], trainer.policy.tokenizer.decode
    tokens, is_sampled = prompt.demonstration
    return decode(prompt.tokens + tokens), decode(list(compress(tokens, is_sampled)))


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"prompt": CHAT},
        {"prompt": "a", "messages": [*CHAT, {"role": "user", "content": "bye"}]},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"Prompt": "a", "Completion": CHAT[1:]},
        {"conversations": [{"from": ROLES[own["role"]], "value": own["content"]} for own in CHAT]},
    ],
)
def test_each_form_of_a_chat_trains_on_the_assistant_alone(llama, row):
    whole = "<s>user:a<turn>assistant:b<turn>user:c<turn>assistant:d<turn>"
    assert shown(llama, write_lines("a.jsonl", [row])) == (whole, "b<turn>d<turn>")


def test_text_gets_an_end_token_and_a_prompts_own_replies_are_not_trained_on(llama):
    Path("a.csv").write_text("question;reply\n2+2?;4\n")
    columns = {"prompt_column": "question", "completion_column": "reply"}
    assert shown(llama, "a.csv", **columns) == ("<s>2+2?4</s>", "4</s>")
    assert shown(llama, "a.csv", chat=True, **columns) == ("<s>user:2+2?<turn>assistant:4<turn>", "4<turn>")
    assert shown(llama, [{"prompt": CHAT[:3], "completion": "d"}])[1] == "d<turn>"


@pytest.mark.parametrize("is_native", [True, False])
def test_tool_calls_are_trained_on_and_their_replies_are_not(base, tmp_path, is_native):
    model = base if is_native else make_model(tmp_path, WITHOUT_TOOLS)
    whole, trained = shown(model, demonstrations, tools=[f"{AGENTS}:double"])
    assert trained == f"<tool_call>{CALL}0}}}}</tool_call><turn>0<turn>" and "Twice n." in whole
    # As tables and OpenAI's logs hold them: with the tools in a column, nulls, and arguments as text.
    schemas = teaching(model).build().task.tools.schemas
    rows = [row | {"tools": json.dumps(schemas)} for row in demonstrations()]
    for row in rows:
        function = row["messages"][1]["tool_calls"][0]["function"]
        function["arguments"] = json.dumps(function["arguments"])
    pandas.DataFrame(rows).to_parquet("a.parquet")
    assert shown(model, "a.parquet") == shown(model, pandas.read_parquet("a.parquet")) == (whole, trained)


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
@pytest.mark.parametrize("budget", [1, 1000])
def test_the_loss_and_gradient_are_transformers_own(model_of, architecture, budget):
    rows = [{"messages": [CHAT[0], {"role": "assistant", "content": "b" * n}, *CHAT[2:]]} for n in (1, 5, 9)]
    data = {"path": rows, "holdout": 0}
    keys = {"prompts_per_step": 3, "micro_batch_tokens": budget, "max_grad_norm": None}
    trainer = SFTConfig(model=model_of(architecture), data=data, eval={"episodes": 0}, **keys).build()
    model, own = trainer.policy.model, list(map(_row, trainer.collector.next_batch().values()))
    tokens, labels = torch.full((3, 60), END), torch.full((3, 60), -100)
    for index, row in enumerate(own):
        whole = torch.tensor(row.prompt + row.tokens)
        tokens[index, : len(whole)] = whole
        labels[index, : len(whole)] = whole.where(
            torch.tensor([False] * len(row.prompt) + row.is_sampled), -100
        )
    expected = model(tokens, labels=labels).loss
    gradients, seen = torch.autograd.grad(expected, model.parameters()), []
    trainer.learner.optimizer.register_step_pre_hook(
        lambda *_: seen.extend(p.grad for p in model.parameters())
    )
    metrics = trainer.step()
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5) and metrics["tokens"] == 15 + 9
    torch.testing.assert_close(seen, list(gradients), atol=1e-5, rtol=1e-3)


def test_it_learns_is_scored_resumes_and_is_reported(base, cli):
    settings = {"episodes": 2, "every_steps": 10, "at_start": True}
    config = teaching(base, eval=settings, rewards="exact_match", model={"lora": 4}, max_new_tokens=30)
    whole = corral.train(config.replace(stop={"steps": 20}), "run")
    parted = corral.resume(corral.train(config.replace(stop={"steps": 10})), stop={"steps": 20})
    assert torch.equal(*(weights(corral.load_policy(run, "latest")) for run in (whole, parted)))
    first, *_, last = whole.metrics()
    assert last["eval_log_likelihood"] > first["eval_log_likelihood"] + 0.2
    score = corral.evaluate(whole)
    assert score.metric == "log_likelihood" and score.episodes == 2 and "pass@4" in score.means
    cli("report", "run", "--out", "page.html")
    assert "eval_log_likelihood" in Path("page.html").read_text()


def test_a_warm_start_is_an_sft_run_that_the_rl_run_starts_from(base):
    start = {"path": f"{AGENTS}:demonstrations", "steps": 5, "prompts_per_step": 4, "lr": 1e-2}
    run = corral.train(calling(base, warm_start=start, rewards="length", max_new_tokens=12), "run")
    alone = teaching(
        base, data={"holdout": 0}, prompts_per_step=4, lr={"start": 1e-2, "end": 0}, stop={"steps": 5}
    )
    chained = calling(base, init_from=str(corral.train(alone).path), rewards="length", max_new_tokens=12)
    assert torch.equal(
        weights(corral.load_policy(run, "warm_start")), weights(corral.load_policy(chained.init_from))
    )
    assert torch.equal(*(weights(corral.load_policy(own, "latest")) for own in (run, corral.train(chained))))
    assert corral.evaluate(run, checkpoint="warm_start", episodes=2).steps == 5
    corral.resume(run, stop={"steps": 3})
    assert len(corral.Run("run/warm_start").metrics()) == 5 and len(run.metrics()) == 3


def test_a_warm_start_on_a_table_resumes_and_knows_its_prompts(base, capsys):
    rows = [{"prompt": row["prompt"], "completion": [CHAT[1]]} for row in map(dict, problems())]
    start = {"path": rows, "steps": 2, "prompts_per_step": len(rows)}
    config = calling(base, warm_start=start, max_new_tokens=8, data={"holdout": 4})
    with pytest.warns(UserWarning, match="needs it passed again"):
        run = corral.resume(corral.train(config), warm_start=start, stop={"steps": 3})
    assert len(run.metrics()) == 3
    corral.evaluate(run, episodes=2)
    assert "2 of these 2 prompts were trained on" in capsys.readouterr().err


def test_a_mistyped_completion_column_is_refused(base):
    with pytest.raises(InputError, match="answr"):
        shown(base, [{"prompt": "a", "messages": CHAT}], completion_column="answr")


def test_bad_input_shows_before_the_warm_start(base):
    write_lines("shown.jsonl", [{"prompt": "1?"}])
    config = calling(base, warm_start={"path": f"{AGENTS}:demonstrations"})
    for changes, message in [
        ({"warm_start": "shown.jsonl"}, "there is no column 'completion'"),
        ({"data": {"path": "shown.jsonl", "holdout": 0}}, "answer"),
        ({"tools": []}, "Set data.chat=true"),
        ({"warm_start": {"path": None, "steps": 3}}, "needs a path to demonstrations"),
    ]:
        with pytest.raises(InputError, match=message):
            corral.train(config.replace(**changes), "run")
        with pytest.raises(InputError, match=message):
            preflight.check(config.replace(**changes))
        assert not Path("run").exists()


def test_resume_takes_up_a_warm_start_and_scores_it_on_the_same_prompts(base):
    class Fail(corral.Callback):
        def on_start(self, run, algorithm):
            raise KeyError

    start = {"path": f"{AGENTS}:demonstrations", "steps": 2}
    settings = {"episodes": 3, "samples": 1}
    config = calling(base, warm_start=start, max_new_tokens=12, data={"holdout": 8}, eval=settings)
    with pytest.raises(KeyError):
        corral.train(config, "run", callbacks=[Fail()])
    shutil.rmtree("run/checkpoints", ignore_errors=True)
    with pytest.raises(InputError, match="began with other settings in lr"):
        corral.resume("run", warm_start={"lr": 0.1})
    assert len(corral.resume("run").metrics()) == len(corral.Run("run/warm_start").metrics()) == 2
    asked = []
    for checkpoint in "warm_start", "latest":
        corral.evaluate("run", checkpoint=checkpoint, episodes=4, completions=checkpoint + ".jsonl")
        asked.append(
            [json.loads(line)["row"] for line in Path(checkpoint + ".jsonl").read_text().splitlines()]
        )
    assert asked[0] == asked[1]


def test_no_part_of_a_row_is_dropped_in_silence(base, tmp_path, capsys):
    weighted = [CHAT[0], CHAT[1] | {"weight": 0}, CHAT[2], CHAT[3] | {"weight": 1}]
    assert shown(base, [{"messages": weighted}]) == ("u:a<turn>\na:b<turn>\nu:c<turn>\na:d<turn>", "d<turn>")
    call = {"from": "gpt", "value": "", "tool_calls": [{"name": "f", "arguments": '{"n": null}'}]}
    _, trained = shown(base, [{"conversations": [{"from": "human", "value": "a"}, call]}])
    assert trained == '<tool_call>{"name": "f", "arguments": {"n": null}}</tool_call><turn>'
    forgetful = make_model(tmp_path, WITHOUT_TOOLS.replace("m.content", "m.content.split('</think>')[-1]"))
    shown(forgetful, [{"messages": [CHAT[0], {"role": "assistant", "content": "<think>so</think>4"}]}])
    assert "leaves out part of a reply" in capsys.readouterr().err


def test_chats_that_open_alike_are_different_rows(base):
    rows = [{"messages": [*CHAT[:2], {"role": "user", "content": str(n)}, CHAT[3]]} for n in range(20)]
    trainer = SFTConfig(model=base, data={"path": rows, "holdout": 6}, eval={"episodes": 2}).build()
    assert (len(trainer.task.prompts.training), len(trainer.task.prompts.held_out)) == (14, 6)
    trainer.evaluate(2, trainer.selection_seed)
    assert len(trainer.evaluate(6, 0)["log_likelihood"]) == 4


@pytest.mark.parametrize(
    "row, message",
    [
        (
            {"prompt": "a", "answer": "b"},
            "line 1: there is no column 'completion'.*The columns are: prompt, answer",
        ),
        ({"prompt": "a", "completion": " "}, "must be text or a list"),
        ({"prompt": "a", "completion": None}, "is empty"),
        ({"messages": CHAT[:1]}, "no reply from the assistant"),
        ({"messages": [*CHAT[:2], CHAT[3]]}, "follow each other"),
        ({"prompt": CHAT[:2], "completion": "d"}, "Move that to the completion"),
        ({"prompt": "a", "completion": "b" * 600}, "with their completions more than the model's 512"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0}]}, "nothing to learn from"),
        ({"prompt": "a", "completion": "b", "tools": [{"type": "function"}]}, "data.chat=true"),
        ({"messages": CHAT, "tools": "hammer"}, "must hold a list of JSON schemas"),
    ],
)
def test_a_bad_row_is_named(base, row, message):
    with pytest.raises(InputError, match=message):
        shown(base, write_lines("a.jsonl", [row]))


def test_keys_that_sft_would_ignore_are_refused(base):
    for keys in ({"eval": {"samples": 2}}, {"environment": f"{AGENTS}:Echo"}, {"group_size": 2}):
        with pytest.raises(InputError, match=r"eval.samples|plays no environment|group_size"):
            teaching(base, **keys)
