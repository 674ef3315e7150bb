import asyncio
import json
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import make_model, small

from corral import CorralError, InputError, preflight
from corral.language import arithmetic
from corral.language.rewards import answers, exact_match, length, math_answer, pattern

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k/test.jsonl"


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        (r"First \boxed{3}, no: \boxed{25}", "025", 1),
        (r"\boxed{27}", 27.0, 1),
        ("1250", "1\xa0250", 1),
        ("So she pays $1,000.", "1000", 1),
        ("It costs $18 and then $20", "20", 1),
        ("#### 1000", "Twice 500 is <<2*500=1000>>1000\n#### 1,000", 1),
        ("#### Step 1\nAdd 2 and 3 to get 5.", 5, 1),
        ("The range is 3-7", 7, 1),
        ("It falls to -7.", -7, 1),
        ("It falls to -7.", 7, 0),
        (r"\boxed{\dfrac{1}{2}}", "0.5", 1),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", 1),
        (r"\boxed{\frac{\sqrt{2}}{2}}", r"$\frac{1}{\sqrt{2}}$", 1),
        (r"Hence it is $2\pi$.", r"\pi \cdot 2", 1),
        (r"\boxed{\{1, 2\}}", r"\{2,1\}", 1),
        (r"\boxed{18 \text{ dollars}}", "18", 1),
        (r"\frac{3}{4}", "3/4", 1),
        (r"\boxed{0.00001}", 1e-5, 1),
        (r"\boxed{4}", ["3", "4"], 1),
        (r"\boxed{x+2}", "x+1", 0),
        (r"\boxed{18.5}", "18", 0),
        (r"18 \boxed{19}", "18", 0),
        (r"The answer is \frac{1}{2}", "0.5", 1),
        (r"The answer is \frac{1}{2}", "2", 0),
        (r"The answer is 2\sqrt{3}.", r"\sqrt{12}", 1),
        ("The answer is 2^10", "1024", 1),
        ("The answer is 1e5", "100000", 1),
        ("The answer is \N{MINUS SIGN}5", "-5", 1),
        ("So:\n\\[\n\\frac{1}{2}\n\\]", "1/2", 1),
        ("So $25 + 6 = 31$.", "31", 1),
        ("**72**", 72, 1),
        ("It's 72", 72, 1),
        ("A: 72", 72, 1),
        ("#### 72\nI checked it 2 times.", 72, 1),
        (r"\boxed{72}", "She sold 48 + 24 clips, so 72 in all.", 1),
        (r"\boxed{0.0000001}", "0.0000004", 0),
        ("I do not know", "18", 0),
        ("", "18", 0),
        ("18", None, None),
    ],
)
def test_math_answer(completion, answer, reward):
    as_chat = [{"role": "assistant", "content": completion}]
    assert (
        math_answer(prompts=["", ""], completions=[completion, as_chat], answer=[answer] * 2) == [reward] * 2
    )


def test_math_answer_can_demand_a_box_after_the_thinking():
    texts = [r"\boxed{1}</think> \boxed{2}", r"\boxed{2}</think> 2", r"\boxed{2}", r"</think>\boxed{2"]
    assert math_answer(texts, [2] * 4, boxed=True, after="</think>") == [1, 0, 0, 0]


@pytest.mark.slow
def test_a_power_tower_ends_and_grading_goes_on():
    texts = [r"\boxed{9^{9^{9^{9^{9}}}}}", r"\boxed{(10^{9})!}", r"\boxed{2^{10}}"]
    assert math_answer(texts, ["1024"] * 3) == [0, 0, 1]


def test_model_text_is_never_run_as_code(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    texts = [code, rf"\boxed{{{code}}}", rf"\boxed{{\text{{{code}}}}}", f"#### {code}", f"${code}$"]
    assert math_answer(texts, ["x+1"] * 5) == [0] * 5
    assert not (tmp_path / "ran").exists()


@given(st.text("a1{}\\$ "), st.recursive(st.just("1"), lambda inner: inner.map("\\sqrt{{{}}}".format)))
def test_the_last_box_is_found_whatever_comes_before(before, inside):
    assert answers.final_answer(f"{before} \\boxed{{{inside}}} then 7") == inside


@pytest.mark.skipif(not GSM8K.exists(), reason="needs ../shared/data")
def test_every_gsm8k_solution_passes_and_a_wrong_number_fails():
    solutions = [json.loads(line)["answer"] for line in GSM8K.read_text().splitlines()]
    numbers = [int(solution.split("####")[1].replace(",", "")) for solution in solutions]
    assert (
        math_answer(solutions, solutions)
        == math_answer([f"It is {n}." for n in numbers], solutions)
        == [1] * 1319
    )
    assert math_answer([f"It is {n + 1}." for n in numbers], solutions) == [0] * 1319


def test_the_other_built_ins():
    assert exact_match([" Yes\n", "yes", "7", "a"], ["Yes", "Yes", 7, None]) == [1, 0, 1, None]
    assert exact_match(["yes"], ["Yes"], ignore_case=True) == [1]
    assert pattern(["<a>\nb</a>", "b"], regex="<a>.*</a>") == [1, 0]
    assert length([[1] * 30, [1] * 5], target=10, scale=10) == [-2, -0.5]
    texts = ["25 + 6 = 31.", "31", "31 or 32", "131", "31.5"]
    assert arithmetic.solved(texts, [31] * 5, [False, True, False, False, False]) == [1, 0, 0, 0, 0]


@pytest.mark.parametrize("system_prompt", [None, "be brief"])
def test_a_function_written_for_trl_works_unchanged(llama, system_prompt):
    calls, loops = [], set()

    async def reward(
        prompts, completions, completion_ids, answer, trainer_state, log_metric, log_extra, **kwargs
    ):
        loops.add(asyncio.get_running_loop())
        calls.append((prompts, completions, answer, trainer_state.global_step))
        log_metric("rows", len(prompts))
        log_extra("truth", answer)
        lengths = list(map(len, completion_ids))
        completion_ids[0].clear()
        return torch.tensor(lengths)

    trainer = small(llama, rewards=[reward], data={"system_prompt": system_prompt}).build()
    metrics = [trainer.step() for _ in range(2)][-1]
    prompts, completions, answer, step = calls[-1]
    assert (len(prompts), step, metrics["logged_rows"], metrics["samples"][0]["truth"]) == (
        16,
        1,
        16,
        answer[0],
    )
    assert metrics["reward"] == metrics["completion_length"] and len(loops) == 1
    if system_prompt:
        assert [message["role"] for message in prompts[0] + completions[0]] == ["system", "user", "assistant"]
    else:
        assert prompts[0].endswith(f"{answer[0]}?") and completions[0] == metrics["samples"][0]["completion"]


def test_rewards_are_weighted_and_each_is_logged(llama):
    rewards = [
        {"name": "length", "weight": -2, "kwargs": {"scale": 1}},
        {"name": "pattern", "kwargs": {"regex": ""}, "weight": 0.5},
        {"name": "pattern", "kwargs": {"regex": "!"}},
        {"name": lambda number: number, "columns": {"number": "answer"}, "weight": 0},
    ]
    metrics = small(llama, rewards=rewards).build().step()
    assert (metrics["reward_pattern"], metrics["reward_pattern_2"]) == (1, 0) and metrics["reward_lambda"] > 0
    assert metrics["reward"] == pytest.approx(2 * metrics["completion_length"] + 0.5)


def test_none_is_not_counted_as_0(llama, algorithm):
    def first(completions):
        return [4, 4, None, None] * 4

    def second(completions):
        return [1, 1, 1, None] * 4

    trainer = small(llama, algorithm, rewards=[first, second]).build()
    assert [item.reward for item in trainer.collector.collect()[0]] == [5, 5, 5, None]
    metrics = trainer.step()
    assert [metrics[key] for key in ("reward", "reward_first", "unscored_fraction")] == [5, 4, 0.25]
    assert (metrics["grad_norm"] == 0) == (algorithm == "grpo")


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (
            lambda answer: [1 / (n - 5) for n in answer],
            r"lambda failed on rows\(\), row 6 .*ZeroDivisionError",
        ),
        (
            lambda answer: answer[1:],
            r"lambda returned 79 values for the 80 completions that start at rows\(\), row",
        ),
        (lambda answer: 1.0, "returned a float"),
        (lambda answer: ["good" if n == 2 else 0 for n in answer], r"gave 'good' for rows\(\), row 3"),
        (lambda answer: [float("inf")] * len(answer), "gave inf"),
    ],
)
def test_a_broken_reward_names_itself_and_the_row(llama, reward, message):
    with pytest.raises(CorralError, match=message):
        small(llama, rewards=[reward], prompts_per_step=20, data={"holdout": 0}).build().step()


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        ("math_anser", "Did you mean 'math_answer'"),
        ([], "at least one"),
        ({"name": "pattern", "kwargs": {"regex": "("}}, "regex .* is not valid"),
        ({"name": "length", "columns": {"target": "answer"}}, "Give it in kwargs"),
        ("pattern", "needs 'regex'"),
        ({"name": "length", "kwargs": {"targt": 3}}, "Did you mean 'target'"),
        ({"name": "length", "wieght": 3}, "Unknown key"),
        ({"name": "exact_match", "columns": {"answer": "solution"}}, "the columns are: prompt, answer"),
    ],
)
def test_a_wrong_entry_is_refused_before_the_model_loads(rewards, message):
    with pytest.raises(InputError, match=message):
        preflight.check(small("no-model-is-loaded", rewards=rewards))


def test_a_reward_model_by_name(llama, tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    name = make_model(tmp_path / "critic", "llama", auto, id2label={0: "bad", 1: "good"})
    trainer = small(llama, rewards=[{"model": name, "kwargs": {"label": "good"}}]).build()
    item = trainer.collector.collect()[0][0]
    inputs = trainer.policy.tokenizer(item.prompt.content + item.text, return_tensors="pt")
    assert item.scores == {"critic": pytest.approx(auto.from_pretrained(name)(**inputs).logits[0, 1].item())}
    for entry, message in (({"model": name}, "one of: bad, good"), ({"model": llama}, "no trained")):
        with pytest.raises(InputError, match=message):
            small(llama, rewards=[entry]).build()
