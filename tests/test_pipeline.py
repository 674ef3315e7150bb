import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import toys
from helpers import assert_same_state, python, small, snapshot, toy, weights

import corral
from corral import PPO, Callback, CorralError, InputError
from corral.runtime.storage.state import load_state, save_state


class Scripted(PPO):
    """Its evaluations score 1, 5, 3, 2, 4 at the first five batches, and 0 after."""

    def evaluate(self, episodes, seed):
        score = dict(enumerate([1, 5, 3, 2, 4], start=1)).get(self.steps // 32, 0)
        return {"return": [score] * episodes, "length": [self.steps] * episodes}


def scripted(**changes):
    config = small(algorithm=Scripted, eval={"episodes": 2, "every_steps": 32}, stop={"steps": 160})
    return config.replace(checkpoint={"every_seconds": 0, "keep": 2}).replace(**changes)


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run, "checkpoints").glob("step-*"))


def test_a_run_folder_holds_its_config_record_and_metrics():
    subprocess.run(
        "git init -q && git -c user.name=a -c user.email=a@b commit -qm a --allow-empty", shell=True
    )
    config = small(eval={"episodes": 1, "every_steps": 50})
    run = corral.train(config)
    assert run.path == Path("runs/ppo-Pendulum-v1")
    assert (
        run.config == corral.load_config(run.path / "config.yaml") == config.replace(name="ppo-Pendulum-v1")
    )
    (start,) = json.loads((run.path / "run.json").read_text())["starts"]
    assert start["versions"]["torch"] in (torch.__version__, torch.__version__.partition("+")[0])
    assert start["commit"] == subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    rows = run.metrics()
    assert [(row["steps"], row["updates"], "eval_return" in row) for row in rows] == [
        (32, 4, False),
        (64, 8, True),
        (96, 12, True),
    ]
    assert 0 < rows[0]["seconds"] < rows[1]["seconds"] and rows[0]["episode_return"] is None


def test_the_code_digest_covers_the_whole_package_and_nothing_beside_it():
    package = Path("copy/corral").absolute()
    shutil.copytree(Path(corral.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))

    def digest():
        code = "from corral.runtime.storage.provenance import code_digest; print(code_digest({}))"
        search_path = os.pathsep.join([str(package.parent), os.environ["PYTHONPATH"]])
        return python(code, env={**os.environ, "PYTHONPATH": search_path})

    before = digest()
    Path("copy/neighbour.py").write_text("# Not Corral's.\n")
    assert digest() == before
    with (package / "functional/losses.py").open("a") as file:
        file.write("# An edit.\n")
    assert digest() != before


def test_the_best_and_the_latest_few_are_kept(capsys):
    run = corral.train(scripted())
    assert saved_steps(run) == [64, 128, 160]
    assert corral.evaluate(run).steps == 64
    assert "Using the best checkpoint, at 64 steps" in capsys.readouterr().err
    assert corral.evaluate(run, checkpoint="latest").steps == 160
    assert corral.evaluate(run, checkpoint=run.path / "checkpoints/step-0000000128").steps == 128
    assert saved_steps(corral.resume(run, stop={"steps": 256})) == [64, 224, 256]


def test_eval_metric_decides_the_best_and_scores_of_two_metrics_are_never_compared():
    run = corral.train(scripted(eval={"metric": "length"}, stop={"steps": 96}))
    assert corral.evaluate(run).steps == 96
    corral.resume(run, eval={"metric": "return"}, stop={"steps": 256})
    assert corral.evaluate(run).steps == 160
    assert saved_steps(run) == [96, 160, 224, 256]


def test_scores_on_another_factorys_env_are_not_compared():
    run = corral.train(small(env=toy("Constant", limit=50), eval={"episodes": 1}, stop={"reward": 40}))
    corral.resume(run, env={"id": toys.Bandit, "kwargs": {}}, stop={"steps": 128})
    assert corral.evaluate(run).steps == 128


def test_stop_reward_is_judged_by_evaluation(capsys):
    run = corral.train(scripted(stop={"reward": 4.5}))
    assert run.metrics()[-1]["steps"] == 64
    assert corral.resume(run).metrics()[-1]["steps"] == 64
    assert "already reached stop.reward=4.5" in capsys.readouterr().err
    assert corral.resume(run, stop={"reward": None}).metrics()[-1]["steps"] == 160


def test_stop_seconds_counts_across_resumes():
    run = corral.train(small(stop={"steps": None, "seconds": 0.1}))
    first = [row["seconds"] for row in run.metrics()]
    assert first[-1] >= 0.1 > max(first[:-1], default=0)
    limit = first[-1] + 0.1
    both = [row["seconds"] for row in corral.resume(run, stop={"seconds": limit}).metrics()]
    assert both == sorted(both) and both[-1] >= limit > both[-2]


def test_the_score_comes_from_other_episodes_than_the_choice():
    run = corral.train(small(eval={"episodes": 3}))
    assert corral.evaluate(run, episodes=3).mean != run.metrics()[-1]["eval_return"]
    assert corral.evaluate(run, episodes=3) == corral.evaluate(run, eval={"episodes": 3})
    assert corral.evaluate(run, episodes=3).mean != corral.evaluate(run, episodes=3, seed=1).mean


def test_callbacks_see_the_run_add_metrics_and_can_end_it():
    events = []

    class Recorder(Callback):
        def on_start(self, run, algorithm):
            events.append((run.path.name, algorithm.steps))

        def on_step(self, row):
            row["double"] = torch.tensor(2 * row["steps"])
            return row["steps"] == 64

        def on_log(self, row):
            events.append((row["steps"], "eval_return" in row))

        def on_checkpoint(self, path):
            events.append(path.name)

        def on_end(self):
            events.append("end")

    run = corral.train(small(eval={"episodes": 1}), "a", callbacks=[Recorder()])
    assert events == [("a", 0), (32, False), (64, True), "step-0000000064", "end"]
    assert [row["double"] for row in run.metrics()] == [64, 128]
    with pytest.raises(InputError, match=r"corral\.Callback"):
        corral.train(small(), callbacks=[print])


def test_resume_restores_all_learner_state(engine):
    states = []

    class Snapshots(Callback):
        def on_start(self, run, algorithm):
            self.algorithm = algorithm
            states.append(algorithm.state_dict())

        def on_end(self):
            states.append(self.algorithm.state_dict())

    run = corral.train(small(env=toy("strict", actions="box"), engine=engine), callbacks=[Snapshots()])
    corral.resume(run, stop={"steps": 128}, callbacks=[Snapshots()])
    assert_same_state(states[2], states[1])


def test_where_episodes_end_with_the_batch_a_resumed_run_equals_an_unbroken_one(engine):
    config = small(env=toy("Constant", limit=4), engine=engine, lr={"start": 0.01, "steps": 192})
    unbroken = corral.train(config.replace(stop={"steps": 192}))
    resumed = corral.resume(corral.train(config), stop={"steps": 192})
    assert torch.equal(weights(corral.load_policy(resumed)), weights(corral.load_policy(unbroken)))
    for got, expected in zip(resumed.metrics(), unbroken.metrics(), strict=True):
        assert all(got[key] == expected[key] for key in expected if not key.endswith("seconds"))
    assert resumed.config.stop.steps == 192


def test_extending_a_run_stretches_its_schedule(capsys):
    run = corral.resume(corral.train(small(lr={"start": 0.006})), stop={"steps": 192})
    assert [row["lr"] for row in run.metrics()] == pytest.approx([0.006, 0.004, 0.002, 0.003, 0.002, 0.001])
    assert "now stretches" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 3}, "seed cannot change"),
        ({"model": {"hidden": [4]}}, "model.hidden was"),
        ({"lr": -1}, "lr must"),
    ],
)
def test_a_refused_resume_changes_nothing(change, message):
    run = corral.train(small())
    before = snapshot(run)
    with pytest.raises(InputError, match=message):
        corral.resume(run, stop={"steps": 500}, **change)
    assert snapshot(run) == before


def test_a_lambda_trains_with_a_warning_and_resumes_when_passed_again():
    with pytest.warns(UserWarning, match="`env` cannot be imported"):
        run = corral.train(small(env=lambda: toys.Counter()))
    assert corral.load_policy(run).act([0, 0]) in (0, 1)
    with pytest.raises(InputError, match="Pass it again"):
        corral.resume(run, stop={"steps": 128})
    assert corral.resume(run, stop={"steps": 128}, env=toys.Counter).metrics()[-1]["steps"] == 128


def test_train_never_overwrites():
    run = corral.train(small(name="a"))
    before = snapshot(run)
    with pytest.raises(InputError, match="corral resume runs/a"):
        corral.train(small(), run)
    with pytest.raises(InputError, match="not empty"):
        corral.train(small(), "runs")
    assert corral.train(small(name="a")).path == Path("runs/a-2")
    assert snapshot(run) == before


@pytest.mark.parametrize("fault", ["reward", "observation"])
def test_a_nan_from_the_env_stops_the_run_and_keeps_the_last_checkpoint(fault):
    with pytest.raises(CorralError, match=f"Env 0 returned nan in its {fault}"):
        corral.train(small(env=toy("Faulty", fault=fault), checkpoint={"every_seconds": 0}), "a")
    assert saved_steps("a") == [32, 64] and weights(corral.load_policy("a")).isfinite().all()
    assert corral.resume("a", env={"kwargs": {"fault": None}}).metrics()[-1]["steps"] == 96


def test_an_envs_exception_saves_the_learner_and_says_how_to_resume():
    with pytest.raises(RuntimeError, match="fell over") as raised:
        corral.train(small(env=toy("Faulty", fault="raise")), "a b")
    assert raised.value.__notes__[0].endswith("at 64 steps with: corral resume 'a b'")


def test_a_failed_evaluation_loses_no_training():
    class Unjudged(PPO):
        def evaluate(self, episodes, seed):
            raise RuntimeError("the judge is out")

    with (
        pytest.raises(RuntimeError, match="judge is out"),
        pytest.warns(UserWarning, match="`algorithm` cannot"),
    ):
        corral.train(small(algorithm=Unjudged, eval={"episodes": 1}), "a")
    assert saved_steps("a") == [96]


def test_state_of_every_kind_survives_the_disk(tmp_path):
    tied = torch.arange(6.0).reshape(2, 3).bfloat16()
    state = {
        "a/b": tied,
        "a": {"b": tied.T, 3: [None, 2**100, "é"]},
        "$tensor": tied.float().numpy()[::-1],
        "x": {},
    }
    save_state(state, tmp_path / "state")
    assert_same_state(load_state(tmp_path / "state"), state)
    with pytest.raises(CorralError, match="'a/0', a set"):
        save_state({"a": [set()]}, tmp_path / "state")


def test_tensorboard_gets_the_metrics():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = corral.resume(corral.train(small(log={"tensorboard": True})), stop={"steps": 128})
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [32, 64, 96, 128]
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in run.metrics()])


def test_weights_and_biases_gets_the_metrics(monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = corral.train(small(log={"wandb": True, "wandb_project": "paddock"}))
    wandb.teardown()
    (stored,) = run.path.glob("wandb/offline-run-*/*.wandb")
    assert b"paddock" in stored.read_bytes()
    assert all(f"{row['loss']:.12f}"[:8].encode() in stored.read_bytes() for row in run.metrics())


@pytest.mark.parametrize(
    ("extra", "change"),
    [
        ("wandb", {"log.wandb": True}),
        ("tensorboard", {"log.tensorboard": True}),
        ("mujoco", {"env": "Hopper-v5"}),
    ],
)
def test_a_missing_extra_names_its_install_command(extra, change, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(InputError, match=rf'pip install "corral\[{extra}\]"'):
        corral.train(small(**change))
    assert not Path("runs").exists()


def test_language_models_name_their_extra(monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "peft", None)
    outcome = cli("train", "grpo-arithmetic")
    assert outcome.status == 2 and 'pip install "corral[llm]"' in outcome.err
