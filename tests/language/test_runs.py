import json
import shutil
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from helpers import assert_same_state, python
from tiny import TINY, make_model, plain_log_probs, small, weights

import corral
from corral import InputError
from corral.language.model.rows import Row

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k/test.jsonl"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def without_times(run):
    return [
        {key: value for key, value in row.items() if not key.endswith("seconds")} for row in run.metrics()
    ]


def test_it_learns_and_is_scored_on_held_out_prompts(llama, algorithm, cli):
    config = small(llama, algorithm, lr=0.01, group_size=8, stop={"steps": 25}, log={"progress": True})
    run = corral.train(config.replace(eval={"episodes": 4, "at_start": True}))
    first, *_, last = run.metrics()
    assert (first["steps"], first["reward"], last["steps"], last["updates"]) == (0, None, 25, 25)
    assert first["eval_reward"] < 0.5 and last["eval_reward"] > 1
    assert last["eval_pass@1"] <= last["eval_pass@2"] <= last["eval_pass@4"]
    score = json.loads(cli("eval", run.path, "--json").out)
    assert score["episodes"] == 4 and score["mean"] > 1


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [
        ("grpo", {"kl_coef": 0.1, "epochs": 2, "minibatch_prompts": 3, "lr": {"start": 1e-3, "steps": 6}}),
        ("grpo", {"variant": "dapo", "rewards": f"{TINY}:only_even", "model": {"lora": 2}}),
        ("lm_ppo", {"max_new_tokens": [[0, 5], [4, 9]], "group_size": [[0, 2], [2, 3]]}),
        ("lm_ppo", {"critic": "separate", "model": {"lora": 2}}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(llama, algorithm, changes):
    config = small(llama, algorithm, eval={"episodes": 2, "every_steps": 1}, **changes)
    unbroken = corral.train(config.replace(stop={"steps": 6}))
    resumed = corral.train(config)  # Three steps of 4 prompts end an epoch of 12.
    for steps in (4, 6):
        corral.resume(resumed, stop={"steps": steps})
    assert without_times(resumed) == without_times(unbroken)
    assert torch.equal(*(weights(corral.load_policy(run, "latest")) for run in (resumed, unbroken)))


def test_a_reward_that_raises_loses_nothing(llama, cli):
    fragile = {"name": f"{TINY}:fragile", "kwargs": {"fail_at": 2}}
    Path("a.yaml").write_text(small(llama, rewards=[fragile]).to_yaml())
    outcome = cli("train", "a.yaml", "--out", "run")
    assert outcome.status == 1 and "The reward fragile failed on rows(), row" in outcome.err
    assert "from the checkpoint at 2 steps with: corral resume run" in outcome.err
    assert cli("resume", "run", f"rewards={TINY}:fragile").status == 0
    assert torch.equal(
        weights(corral.load_policy("run")), weights(corral.load_policy(corral.train(small(llama))))
    )


def test_the_kl_stop_drops_the_minibatch_that_trips_it(llama):
    config = small(llama, "lm_ppo", micro_batch_tokens=20)
    unstopped = [config.replace(epochs=epochs).build() for epochs in (2, 3)]
    kls = [trainer.step()["last_kl"] for trainer in unstopped]
    stopped = config.replace(epochs=9, target_kl=sum(kls) / 2).build()
    metrics = stopped.step()
    assert (metrics["early_stop"], metrics["updates"], metrics["last_kl"]) == (True, 2, kls[1])
    assert torch.equal(weights(stopped.policy), weights(unstopped[0].policy))


def test_the_reward_lands_on_each_rows_last_real_token(llama):
    trainer = small(llama, "lm_ppo", gamma=0.5, gae_lambda=1, kl_coef=0, normalize_advantages=False).build()
    rows = [Row([0], [5] * length, values=torch.zeros(length)) for length in (1, 3, 2)]
    trainer._estimate_advantages(rows, torch.tensor([1.0, 8, -2]))
    assert [row.returns.tolist() for row in rows] == [[1], [2, 4, 8], [-1, -2]]


def test_dynamic_sampling_fills_the_batch_and_is_bounded(llama):
    config = small(llama, variant="dapo", rewards=f"{TINY}:only_even")
    sampled, kept = config.build()._collect()
    assert len(sampled) > 4 and [group[0].prompt.columns["answer"] % 2 for group in kept] == [0] * 4
    hopeless = config.replace(rewards=lambda completions: [0] * len(completions), sampling_rounds=3).build()
    metrics = hopeless.step()
    assert (metrics["groups"], metrics["updates"], hopeless.collector.position) == (0, 0, 12)


def test_a_policy_loads_alone_and_asks_as_training_did(llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    run = corral.train(small(base, data={"system_prompt": "be brief", "template": "say {prompt}"}))
    shutil.rmtree(base)
    policy = corral.load_policy(run)
    prompt = policy.tokenizer.encode("system:be brief<turn>user:say 5<turn>assistant:")
    greedy = policy.model.generate(torch.tensor([prompt]), max_new_tokens=12, repetition_penalty=1.0)
    assert policy.act("5") == policy.tokenizer.decode(greedy[0, len(prompt) :], skip_special_tokens=True)
    assert policy.act("5", deterministic=False, rng=1) != policy.act("5", deterministic=False, rng=2)


def test_lora_trains_only_adapters_and_keeps_no_second_model(llama):
    trainer = small(llama, model={"lora": {"rank": 2, "modules": ["q_proj"]}}, kl_coef=0.1).build()
    metrics = [trainer.step() for _ in range(2)]
    assert metrics[0]["kl_loss"] == 0 < metrics[1]["kl_loss"] and trainer.learner.reference is None
    assert weights(trainer.policy).numel() == 2 * 2 * (16 + 16)


@pytest.mark.slow
def test_export_writes_what_plain_transformers_loads(llama, cli):
    runs = {
        "full": corral.train(small(llama, lr=0.01)),
        "lora": corral.train(small(llama, lr=0.01, model={"lora": 2})),
    }
    exports = {"full": ("full",), "adapter": ("lora",), "merged": ("lora", "--merge-lora")}
    for out, (kind, *flags) in exports.items():
        assert cli("export", runs[kind].path, "--out", out, *flags).status == 0
        ends = json.loads(Path(out, "generation_config.json").read_text())["eos_token_id"]
        assert ends == sorted(corral.load_policy(runs[kind]).end_tokens)
    assert Path("adapter/adapter_config.json").exists() and not Path("merged/adapter_config.json").exists()
    code = """
import json, sys, torch, transformers
for folder in sys.argv[1:]:
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode("ab")
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits
    print(logits[0, -1].log_softmax(-1)[9].item())
assert "corral" not in sys.modules
"""
    got = list(map(float, python(code, *exports, llama).split()))
    policies = [corral.load_policy(runs[kind]) for kind, *_ in exports.values()]
    assert got[:3] == pytest.approx(
        [plain_log_probs(p.model, [0, 4, 5], [9]).item() for p in policies], abs=1e-4
    )
    assert min(abs(value - got[3]) for value in got[:3]) > 1e-3
    assert "already exists" in cli("export", runs["full"].path, "--out", "full").err
    assert "no LoRA to merge" in cli("export", runs["full"].path, "--out", "new", "--merge-lora").err


def test_init_from_another_run(llama, model_of):
    source = corral.train(small(llama))
    with pytest.raises(InputError, match=r"model\.name cannot change"):
        corral.resume(source, model=model_of("qwen2"), stop={"steps": 9})
    assert torch.equal(
        weights(small(llama, "lm_ppo", init_from=source).build().policy), weights(corral.load_policy(source))
    )
    for model, message in (
        (model_of("gpt2"), "of another model"),
        ({"name": llama, "lora": 2}, "model.lora was"),
    ):
        with pytest.raises(InputError, match=message):
            small(model, init_from=source).build()


def test_code_that_comes_with_a_model_is_never_run(llama, tmp_path):
    folder = Path(shutil.copytree(llama, tmp_path / "sly"))
    (folder / "sly.py").write_text(f"open('{tmp_path}/ran', 'w')")
    (folder / "config.json").write_text(
        json.dumps({"model_type": "sly", "auto_map": {"AutoConfig": "sly.Config"}})
    )
    with pytest.raises(InputError, match="cannot load"):
        small(folder).build()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("group_size=1", "at least 2"),
        ("temperature=0", "temperature must be above 0"),
        ("max_new_tokens=96", "room for a prompt"),
        ("max_new_tokens=[[5, 8]]", "rise from step 0"),
        ("eval.metric=pass@3", "Unknown eval.metric"),
        ("data.path=absent.csv", "There is no file"),
        ("data.prompt_column=question", "The columns are: prompt, answer"),
        ("data.holdout=20", "All 20 prompts are held out"),
        ("data.split=test", "only to a hub dataset"),
        ("model.name=/absent/model", "cannot load"),
        ("model.lora={rank: 2, modules: [q_prj]}", "Did you mean 'q_proj'"),
        ("model.lora={rank: 2, modules: [lm_head]}", "could not be merged"),
        ("overlong_penalty=2", "only with overlong_tokens"),
        ("rewards.0.weight=2", "whole list"),
    ],
)
def test_bad_input_exits_2(llama, override, message, cli):
    Path("a.yaml").write_text(small(llama).to_yaml())
    outcome = cli("train", "a.yaml", override)
    assert outcome.status == 2 and message in outcome.err and not Path("runs").exists()


@pytest.mark.parametrize(
    ("recipe", "model"), [("grpo-arithmetic", SMOL), ("lm-ppo-arithmetic", "distilbert/distilgpt2")]
)
@pytest.mark.slow
def test_real_models_share_prompts_and_agree_with_transformers(recipe, model):
    config = corral.load_config(
        recipe, model=model, prompts_per_step=2, group_size=2, max_new_tokens=4, kl_coef=0
    )
    trainer = config.replace(data={"system_prompt": "Be brief." if model == SMOL else None}).build()
    rows = [Row(item.prompt.tokens, item.tokens) for group in trainer.collector.collect() for item in group]
    stock = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    assert trainer.policy.language_model.shares_prompts
    with torch.no_grad():
        for row, got in zip(rows, trainer._predict(rows).log_probs, strict=True):
            expected = plain_log_probs(stock, row.prompt, row.tokens)
            torch.testing.assert_close(got[: len(row.tokens)], expected, atol=1e-3, rtol=0)


@pytest.mark.skipif(not GSM8K.exists(), reason="needs ../shared/data")
@pytest.mark.parametrize("recipe", ["deepscaler", "grpo-gsm8k"])
def test_the_large_recipes_run_with_only_model_data_and_sizes_changed(recipe, tmp_path):
    model = make_model(tmp_path / "model", "llama", max_position_embeddings=1200)
    data = {"path": GSM8K, "prompt_column": "question", "subset": None}
    sizes = {"prompts_per_step": 2, "minibatch_prompts": 1, "group_size": 2, "max_new_tokens": 4}
    config = corral.load_config(
        recipe, model=model, data=data, **sizes, stop={"steps": 1}, eval={"episodes": 2}
    )
    last = corral.train(config).metrics()[-1]
    assert (last["updates"], last["eval_reward_math_answer"], last["overlong_prompts"]) == (
        2,
        last["eval_pass@1"],
        0,
    )


def test_keys_that_one_update_a_batch_leaves_idle_draw_a_warning(llama, capfd):
    small(llama, clip_high=0.3, epochs=2).build()
    assert "nothing comes of" not in capfd.readouterr().err
    small(llama, clip_high=0.3).build()
    assert "nothing comes of clip_high" in capfd.readouterr().err


@pytest.mark.parametrize("algorithm", ["grpo", "lm_ppo"])
def test_a_finished_runs_model_is_freed_without_waiting_for_the_garbage_collector(llama, algorithm):
    models = []

    class Watching(corral.Callback):
        def on_start(self, run, trainer):
            models.append(weakref.ref(trainer.policy))

    corral.train(small(llama, algorithm, stop={"steps": 1}), callbacks=[Watching()])
    assert models[0]() is None


def test_a_weight_that_is_frozen_during_a_run_stays(llama):
    trainer = small(llama, weight_decay=0.1).build()
    trainer.step()
    frozen = trainer.policy.model.get_input_embeddings().weight.requires_grad_(False)
    before = frozen.clone()
    assert trainer.step()["batch_updates"] == 1 and torch.equal(frozen, before)


@pytest.mark.parametrize("critic", ["head", "separate"])
def test_ppos_critic_comes_with_init_from(llama, critic):
    config = small(llama, "lm_ppo", critic=critic, stop={"steps": 1})
    trained = config.build()
    trained.step()
    state = config.replace(init_from=corral.train(config)).build().state_dict()
    assert state["value_head"]["weight"].any()
    for part in "value_head", "critic":
        assert_same_state(state[part], trained.state_dict()[part])
