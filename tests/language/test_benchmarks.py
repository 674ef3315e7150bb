"""Scoring a model without a run, what is logged of completions, and the objects of a TRL script."""

import json
from pathlib import Path
from statistics import fmean, stdev

import datasets
import pandas
import peft
import pytest
import torch
import transformers
from tiny import TINY, plain_log_probs, rows, small, vowels, weights, write_lines

import corral
from corral import InputError
from corral.language import evaluation


def lines_of(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_a_model_is_scored_on_every_row_with_no_run(llama, cli, monkeypatch):
    monkeypatch.setattr(evaluation, "_PROMPTS_AT_ONCE", 7)
    write_lines("test.jsonl", rows())
    keys = f"model={llama}", "data=test.jsonl", f"rewards=[{TINY}:vowels, length]", "max_new_tokens=9"
    score = json.loads(
        cli("eval", "grpo", *keys, "eval.samples=2", "--completions", "out.jsonl", "--json").out
    )
    saved = lines_of("out.jsonl")
    assert [(line["prompt"], line["sample"]) for line in saved] == [
        (row["prompt"], n) for row in rows() for n in (0, 1)
    ]
    for line in saved:
        assert line["rewards"] == {"vowels": vowels([line["completion"]])[0], "length": -line["tokens"] / 100}
    assert score["episodes"] == 20 and score["mean"] == pytest.approx(fmean(line["reward"] for line in saved))
    assert sorted(path.name for path in Path().iterdir()) == ["out.jsonl", "test.jsonl"]
    with pytest.raises(InputError, match="already exists"):
        corral.evaluate(small(llama), completions="out.jsonl")


def test_a_benchmark_is_the_evaluation_data_and_may_take_a_runs_policy(llama, capsys):
    run = corral.train(small(llama, lr=0.05))
    config = small(llama, data={"eval_path": write_lines("test.jsonl", rows()[:15])}, eval={"temperature": 0})
    score = corral.evaluate(config, init_from=str(run.path), completions="out.jsonl")
    assert score.episodes == 15 and "were trained on" in capsys.readouterr().err
    assert all(
        line["completion"] == corral.load_policy(run).act(line["prompt"])
        for line in lines_of("out.jsonl")[::20]
    )
    assert corral.evaluate(config, episodes=3).episodes == 3
    assert corral.evaluate(run, completions="own.jsonl").episodes * 4 == len(lines_of("own.jsonl"))


def test_a_recipe_of_control_has_nothing_to_score():
    with pytest.raises(InputError, match="Train it, and give the run's folder"):
        corral.evaluate("ppo-cartpole")


def test_the_entropy_the_spread_and_the_kl_are_logged(llama, algorithm):
    config = small(llama, algorithm, lr=0.02, kl_coef=0, log={"reference_kl": True, "samples": 16})
    trainer, reference = config.build(), transformers.AutoModelForCausalLM.from_pretrained(llama)
    assert trainer.step()["reference_kl"] == pytest.approx(0, abs=1e-5)
    groups = trainer.collector.collect()
    own, first = (
        torch.cat(
            [plain_log_probs(model, item.prompt.tokens, item.tokens) for group in groups for item in group]
        )
        for model in (trainer.policy.model, reference)
    )
    metrics = trainer.step()
    assert metrics["entropy"] == pytest.approx(-own.mean().item(), abs=1e-4)
    assert metrics["reference_kl"] == pytest.approx((own - first).mean().item(), abs=1e-4)
    rewards = [[item.reward for item in group] for group in groups]
    assert metrics["group_reward_std"] == pytest.approx(fmean(map(stdev, rewards)))
    sample = metrics["samples"][0]
    assert sample["rewards"] == {"vowels": rewards[0][0]} and isinstance(sample["advantage"], float)
    if algorithm == "grpo":
        expected = (rewards[0][0] - fmean(rewards[0])) / (stdev(rewards[0]) + 1e-4)
        assert sample["advantage"] == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:The code in")
@pytest.mark.parametrize("table", [list, pandas.DataFrame, datasets.Dataset.from_list])
def test_a_table_in_memory_trains_as_its_file_does(llama, table):
    runs = [corral.train(small(llama, data={"path": path})) for path in (table(rows()), f"{TINY}:rows")]
    assert torch.equal(*(weights(corral.load_policy(run)) for run in runs))
    with pytest.raises(InputError, match="Pass it again"):
        corral.evaluate(runs[0])
    assert corral.evaluate(runs[0], data=table(rows())).mean == corral.evaluate(runs[1]).mean


def test_a_loaded_model_and_a_lora_config_are_taken_as_they_are(llama):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    with torch.no_grad():
        model.model.norm.weight *= 2
    lora = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["v_proj"])
    run = corral.train(small(model).replace(model={"lora": lora}))
    trained = corral.load_policy(run).model
    settings = trained.peft_config["default"]
    assert (settings.r, settings.lora_alpha, set(settings.target_modules)) == (2, 6, {"v_proj"})
    assert torch.equal(trained.get_base_model().model.norm.weight, model.model.norm.weight)
    assert len(corral.resume(run, stop={"steps": 4}).metrics()) == 4
    default = small(llama).replace(model={"lora": peft.LoraConfig()}).build().policy.model
    assert set(default.peft_config["default"].target_modules) == {"q_proj", "v_proj"}
    with pytest.raises(InputError, match="no counterpart of the LoraConfig's use_dora"):
        small(llama).replace(model={"lora": peft.LoraConfig(use_dora=True)})
