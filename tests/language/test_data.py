import contextlib
import csv
import io
import json
import shutil
import tracemalloc
from pathlib import Path

import pandas
import pyarrow
import pytest
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from tiny import rows, small, write_lines

from corral import InputError, load_policy, train
from corral.data.records import read_records
from corral.language.config.data import DataConfig, RewardConfig
from corral.language.data.chat import Chat
from corral.language.data.prompt_set import Completion, PromptSet
from corral.language.data.prompts import PromptFormat
from corral.language.rewards.judge import Reward, score_groups

ROWS = [
    {"prompt": 'Café, "two"; lines\nhere', "answer": 7, "code": "025"},
    {"prompt": "b", "answer": -2, "code": "1"},
]
CSV = 'prompt,answer,code\n"Café, ""two""; lines\nhere",7,025\nb,-2,1\n'
SEMICOLONS = 'prompt;answer;code\n"Café, ""two""; lines\nhere";7;025\nb;-2;1\n'
LINES = "\n".join(map(json.dumps, ROWS))


def read(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [record.columns for record in read_records(str(Path(name).resolve()), None, "train", "prompt")]


def prompt_set(seed=0, **keys):
    return PromptSet(DataConfig(**{"path": rows, **keys}), seed)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", "sep=;\nMy prompts, 2026;;\n\n" + SEMICOLONS + ";;\n\n"),
        ("a.tsv", SEMICOLONS.replace(";", "\t").replace('""\t', '"";')),
        ("a.csv", CSV.replace("prompt,answer,code", "prompt, answer ,code,").replace("-2,1", " -2, 1,")),
        ("a.jsonl", LINES),
        ("a.jsonl", ("\n" + LINES.replace("\n", "\r\n\r\n") + "\n").encode("utf-8-sig")),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", LINES),
    ],
)
def test_files_as_people_save_them(name, content):
    assert read(name, content) == ROWS


def test_parquet_and_a_dataset_folder(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    Path("set").mkdir()
    for split, row in zip(("train", "test"), ROWS, strict=True):
        parquet.write_table(pyarrow.Table.from_pylist([row]), f"set/{split}.parquet")
    assert read_records("set/test.parquet", None, "train", "prompt")[0].columns == ROWS[1]
    prompts = prompt_set(path="set", eval_split="test")
    assert [prompt.columns for prompt in prompts.training + prompts.held_out] == ROWS
    with pytest.raises(InputError, match="split 'valid'"):
        prompt_set(path="set", eval_split="valid")


def test_a_single_column_needs_no_quotes_and_a_cell_may_hold_a_chat():
    assert read("a.csv", "Prompt\nwell, why; not\n") == [{"Prompt": "well, why; not"}]
    assert prompt_set(path="a.csv", holdout=0).training[0].content == "well, why; not"
    cell = '"[{""role"": ""user"", ""content"": ""hi""}]"'
    assert read("a.csv", f"prompt\n{cell}\n") == [{"prompt": [{"role": "user", "content": "hi"}]}]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text('a ,;"\n\t', max_size=6), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_survives_csv(texts, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([["n", "prompt"], *([1, f"x{text}x"] for text in texts)])
    assert read("a.csv", file.getvalue()) == [{"n": 1, "prompt": f"x{text}x"} for text in texts]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from([*'{}[]",;:\n\r1 \0', "prompt"])).map("".join),
    st.sampled_from(["a.csv", "a.json"]),
)
def test_any_file_is_read_or_refused(text, name):
    with contextlib.suppress(InputError):
        assert all(isinstance(row, dict) for row in read(name, text))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nq,1\n", "line 2: there is no column 'prompt'.*are: question, answer"),
        ("a.csv", "prompt,answer\nwell, then,1\n", "line 2: there are more cells than the 2"),
        ("a.csv", 'prompt,answer\n"open,1\n', "Check its quotes"),
        ("a.csv", "prompt,answer\na,1\n,2\n", "line 3: the column 'prompt' is empty"),
        ("a.csv", "prompt;answer\na;5\nb;2,5\n", "'2,5' may be a decimal"),
        ("a.csv", "question,kind\nq1,quiz\nq2,prompt\nq3,quiz\n", "no column 'prompt'"),
        ("a.jsonl", '{"prompt": NaN}', "is empty"),
        ("a.csv", "prompt,prompt\na,b\n", "two columns named"),
        ("a.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("a.csv", "prompt\n", "has no rows"),
        ("a.jsonl", '{"prompt": "a"}\n\n{prompt: 1}', "line 3: not valid JSON"),
        ("a.jsonl", '{"prompt": [{"from": "me"}]}', "line 1: a chat must be"),
        ("a.jsonl", "[" * 100_000, "too deep"),
        ("a.json", '["a"]', "must name its columns"),
        ("a.parquet", "text", "not a Parquet file"),
        ("a.xlsx", "", "Save it as"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_names_the_cause(name, content, message):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message):
        prompt_set(path=name)


def test_cells_lose_nothing():
    text = "prompt,price,span,any,chat\n\"  def f():\n\",2.50,\"[1, 2]\",\"['a', 'b']\",[{'role': 'user'}]\n"
    expected = {"prompt": "  def f():\n", "price": "2.50", "span": "[1, 2]", "any": ["a", "b"]}
    assert read("a.csv", text) == [{**expected, "chat": [{"role": "user"}]}]


def test_prompts_that_differ_in_a_templates_column_are_held_out_apart():
    path = write_lines("a.jsonl", [{"prompt": "add", "input": n} for n in range(50)])
    prompts = prompt_set(path=path, template="{prompt} {input}")
    assert (len(prompts.training), len(prompts.held_out)) == (45, 5)


def test_templates_fill_columns_and_leave_latex_alone():
    row = {"q": "1 + {x}", "topic": "sums", "answer": 2}
    shape = PromptFormat("q", r"{topic}: {prompt} in \boxed{answer} or \boxed{}", None, False)
    assert shape.content(row) == r"sums: 1 + {x} in \boxed{answer} or \boxed{}"
    chat = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ]
    expected = [{"role": "system", "content": "be brief"}, *chat[:2], {"role": "user", "content": "c!"}]
    assert PromptFormat("q", "{q}!", "be brief", False).content({"q": chat}) == expected
    assert chat[2]["content"] == "c"
    for template, message in (
        ("{topik}", "no column 'topik'"),
        ("hello", "no place for the prompt"),
        (r"{q}\n{prompt}", "double quotes"),
    ):
        with pytest.raises(InputError, match=message):
            PromptFormat("q", template, None, False).content(row)


def test_held_out_prompts_are_never_trained_on_whatever_the_seed_order_or_repeats():
    first = prompt_set(holdout=0.25)
    second = prompt_set(seed=5, path=write_lines("a.jsonl", rows()[::-1] * 2), holdout=5)
    held_out = [prompt.content for prompt in first.held_out]
    assert held_out == [prompt.content for prompt in second.held_out] and len(held_out) == 5
    assert len(second.training) == 30 and not {prompt.content for prompt in second.training} & set(held_out)
    assert [prompt.content for prompt in first.for_selection(2)] == held_out[:2]


def test_an_eval_file_is_kept_out_of_training(capsys):
    assert len(prompt_set(eval_path=write_lines("b.jsonl", rows()[:3])).training) == 17
    assert "3 rows are also held out" in capsys.readouterr().err


def test_each_epoch_has_every_prompt_once_in_a_new_order():
    prompts = prompt_set(holdout=0)
    first, second = ([prompts.at(20 * epoch + n).columns["answer"] for n in range(20)] for epoch in (0, 1))
    assert first != second and sorted(first) == sorted(second) == list(range(20))


def test_overlong_prompts_are_counted_and_never_cut(llama, capsys):
    data = {"path": write_lines("a.jsonl", [*rows(), {"prompt": "a" * 84}]), "holdout": 0}
    trainer = small(llama, data=data).build()
    assert "1 of 21 prompts have more than 84 tokens" in capsys.readouterr().err
    assert trainer.step()["overlong_prompts"] == 1 and len(trainer.collector.prompts.training) == 20
    with pytest.raises(InputError, match="21 of 21 prompts"):
        small(llama, data={**data, "max_prompt_tokens": 2}).build()


def test_two_lines_that_could_each_be_the_header_are_named():
    for content in ("Prompt\n" + CSV, "prompt\nBe kind, prompt, and brief\nOne, two, three\n"):
        with pytest.raises(InputError, match="line 1 or line 2 could be the header"):
            read("a.csv", content)
    assert read("a.csv", 'prompt\n"Be kind, prompt, and brief"\n') == [
        {"prompt": "Be kind, prompt, and brief"}
    ]


VERL = [
    {"prompt": f"q{n}", "reward_model": {"ground_truth": f"{n} + 9i", "style": "rule"}, "info": {"n": n}}
    for n in range(4)
]


def answers_given(path, column, name=None):
    """What a reward gets as its answer for each row."""
    prompts, seen = prompt_set(path=path, holdout=0), []

    def remember(answer):
        seen.extend(answer)
        return [0] * len(answer)

    entry = RewardConfig(name=name or remember, columns={"answer": column})
    batch = [Completion(p, [1], "", False) for p in prompts.training]
    score_groups([Reward("own", entry, prompts.column_names())], [batch], None)
    return seen


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.csv"])
def test_a_dotted_name_reads_a_field_and_a_struct_is_no_answer(name):
    parquet.write_table(pyarrow.Table.from_pylist(VERL), "a.parquet")
    pandas.DataFrame(VERL).to_csv("a.csv")
    write_lines("a.jsonl", VERL)
    assert answers_given(name, "reward_model.ground_truth") == [f"{n} + 9i" for n in range(4)]
    with pytest.raises(InputError, match=r"holds structs.*reward_model\.ground_truth"):
        answers_given(name, "reward_model", "math_answer")
    with pytest.raises(InputError, match=r"the columns are: .*reward_model\.ground_truth"):
        answers_given(name, "reward_model.truth")
    shaped = prompt_set(
        path=name, holdout=0, prompt_column="reward_model.style", template="{prompt} {info.n} {a.b}"
    )
    assert shaped.training[3].content == "rule 3 {a.b}"


def test_a_sharegpt_chat_is_read_up_to_its_last_reply():
    turns = [("system", "be brief"), ("human", "a"), ("gpt", "b"), ("human", "c"), ("gpt", "the answer")]
    chat = [{"from": speaker, "value": text} for speaker, text in turns]
    roles = ["system", "user", "assistant", "user"]
    expected = [{"role": role, "content": text} for role, (_, text) in zip(roles, turns, strict=False)]
    shape = PromptFormat("q", None, None, False)
    assert shape.content({"q": chat}) == shape.content({"q": chat[:-1]}) == expected
    assert shape.source({"q": chat}) == expected
    with pytest.raises(InputError, match="from 'narrator'"):
        shape.content({"q": [{"from": "narrator", "value": "a"}]})


def test_chats_and_answers_held_as_numpy_arrays():
    chat = [{"role": "system", "content": "it's } {'so'"}, {"role": "user", "content": "a"}]
    parquet.write_table(pyarrow.Table.from_pylist([{"prompt": chat, "answer": ["1", "2"]}]), "a.parquet")
    frame = pandas.read_parquet("a.parquet")
    frame.to_csv("a.csv")
    for path in (lambda: frame, lambda: frame.to_dict("records"), "a.csv"):
        prompts = prompt_set(path=path, holdout=0)
        reward = Reward("own", RewardConfig(name="math_answer"), prompts.column_names())
        assert prompts.training[0].content == chat
        group = [Completion(prompts.training[0], [1], text, False) for text in "13"]
        score_groups([reward], [group], None)
        assert [item.reward for item in group] == [1, 0]


def test_stray_quotes_that_join_prompts_draw_a_warning(capsys):
    lines = [f"q{n},{n}," + ('"' if n in (2, 8) else "") for n in range(10)]
    assert len(read("a.csv", "\n".join(["prompt,answer,note", *lines]))) == 4
    assert "a.csv, line 4: a double quote" in capsys.readouterr().err
    read("a.csv", 'prompt,answer\n"Dear Bo,\nthanks",1\n"\nAdd 1, 2\nand 3\n",6\n')
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("cell", "message"), [("1.250", "counts as a decimal"), ("#DIV/0!", "line 3")])
def test_a_doubtful_number_draws_a_warning(capsys, cell, message):
    assert read("a.csv", f"prompt;answer\na;950\nb;{cell}\n")[1]["answer"] == cell
    assert message in capsys.readouterr().err


def test_the_chat_templates_options_reach_training_and_the_stored_policy(llama):
    shutil.copytree(llama, "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    tokenizer.chat_template = "{{ messages[0].content }}{% if think is false %} no{% endif %}"
    tokenizer.save_pretrained("model")
    config = small("model", data={"path": rows, "chat_template_kwargs": {"think": False}}, stop={"steps": 1})
    assert tokenizer.decode(config.build().collector.prompts.at(0).tokens).endswith(" no")
    policy = load_policy(train(config))
    with pytest.raises(InputError, match="has 203 tokens"):
        policy.act("a" * 200)
    state = policy.state_dict()
    del state["format"]["chat_template_kwargs"]
    with pytest.raises(InputError, match="has 200 tokens"):
        type(policy).from_state(state, trust_code=False).act("a" * 200)
    for keys, message in [
        ({"chat_template_kwargs": {"thinks": False}}, "never reads 'thinks'"),
        ({"chat_template_kwargs": {"think": False}, "chat": False}, "needs the chat template"),
    ]:
        with pytest.raises(InputError, match=message):
            small("model", data={"path": rows, **keys}).build()


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_prompts_take_about_their_size_in_memory(name, llama):
    frame = pandas.DataFrame({"prompt": [f"{n} " + "add one " * 60 for n in range(500)], "answer": 1})
    frame.to_csv(name) if name == "a.csv" else frame.to_json(name, orient="records", lines=name == "a.jsonl")
    chat = Chat(transformers.AutoTokenizer.from_pretrained(llama), {}, frozenset())
    prompt_set().tokenize(chat, 1000)
    tracemalloc.start()
    prompts = prompt_set(path=name, template="Solve: {prompt}")
    prompts.tokenize(chat, 1000)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(prompts.training) == 450 and held < 1.5 * Path(name).stat().st_size
