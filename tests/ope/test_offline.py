"""BC and IQL, from the logs to a verdict, an exported file or an env."""

import json
import re
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import assert_same_state, small, small_replay

import corral
from corral import InputError
from corral.control.offline.seen import Fingerprints, SeenEpisodes
from corral.core import registry
from corral.regress import logged
from corral.runtime.storage.policies import find_policy

both = pytest.mark.parametrize("name", ["bc", "iql"])
TINY = {"model.hidden": [16], "minibatch_size": 64, "stop.steps": 2, "threads": 1, "log.progress": False}
UNJUDGED = {"eval.episodes": 0, "logs.test_share": 0}
COLUMNS = {
    "obs": "town,age",
    "action": "offer",
    "reward": "bought",
    "action_prob": "chance",
    "cluster": "user",
}


def config_of(name, logs, **changes):
    if isinstance(logs, dict):
        pd.DataFrame({key: list(own) for key, own in logs.items()}).to_parquet(logs := "logs.parquet")
    return corral.load_config(name, **{"logs.path": str(logs), **TINY, **changes})


def offers(rows=3000, seed=0):
    """A call is best in Oslo, and mail elsewhere. The logged policy mostly mails."""
    rng = np.random.default_rng(seed)
    town, is_call = rng.choice(["Oslo", "Rome", None], rows), rng.random(rows) < 0.3
    return pd.DataFrame(
        {
            "user": np.arange(rows) // 3,
            "town": town,
            "age": np.where(rng.random(rows) < 0.1, np.nan, rng.uniform(18, 80, rows).round(2)),
            "offer": np.where(is_call, "call", "mail"),
            "bought": 1 * (rng.random(rows) < np.where(is_call == (town == "Oslo"), 0.7, 0.2)),
            "chance": np.where(is_call, 0.3, 0.7),
        }
    )


@pytest.fixture(scope="module")
def bandit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bandit")
    offers().to_csv(file := folder / "offers.csv", index=False)
    keys = {"logs.columns": COLUMNS, "stop.steps": 20, "lr": 0.01, "eval.every_steps": 20}
    return file, corral.train(config_of("iql", file, **keys), folder / "run").path


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    return logged.setup(tmp_path_factory.mktemp("cartpole"))["logs"]


def steering(rows=1500):
    """One step in Pendulum's spaces. The best torque is the first number, and the logged ones are narrow."""
    rng = np.random.default_rng(0)
    obs, action = rng.uniform(-1, 1, (rows, 3)), rng.uniform(-1, 1.5, rows)
    return {"obs": obs, "action": action, "reward": -((action - obs[:, 0]) ** 2)}


def test_a_csv_becomes_a_better_policy_judged_on_clusters_that_it_never_saw(bandit, cli):
    file, run = bandit
    status, out, _ = cli("ope", file, "--policy", f"learned={run}")
    assert status == 0 and out.startswith("learned is better than the logged policy")
    assert re.search("2,2[45]. of 3,000 episodes were used to train or choose learned", out)
    policy, table = corral.load_policy(run), offers()
    is_kept = ~policy.seen[0].is_seen
    assert not set(table["user"][is_kept]) & set(table["user"][~is_kept])
    kept = table[is_kept]
    expected = np.mean((policy.act(kept) == kept["offer"]) / kept["chance"] * kept["bought"])
    for logs in file, table.sample(frac=1, random_state=0), kept:
        assert corral.assess(logs, run, estimators=["is"]).estimates["is"].value == pytest.approx(expected)
    fresh = corral.assess(offers(seed=1), run, estimators=["is"])
    assert (fresh.episodes, fresh.verdict) == (3000, "better")
    assert not corral.assess(kept, run, estimators=["is"]).warnings
    mixed = pd.concat([table.sample(300, random_state=0), offers(seed=1)])
    assert "hold episodes that" in corral.assess(mixed, run, estimators=["is"]).answer
    assert corral.Run(run).metrics()[-1]["eval_dm"] == pytest.approx(0.7, abs=0.08)


def test_clusters_that_training_did_not_know_of_draw_a_warning(bandit):
    result = corral.assess(offers().assign(day=np.arange(3000) % 50), bandit[1], columns={"cluster": "day"})
    assert result.verdict == "cannot tell" and "logs.columns.cluster=day" in result.answer


def test_a_policy_and_its_export_take_the_tables_own_values(bandit):
    policy = corral.load_policy(bandit[1])
    assert policy.act({"town": "Oslo", "age": 30}) == "call" and policy.act(["Rome", np.nan]) == "mail"
    table = offers(200, seed=1)
    assert (policy.act(table) == np.where(table["town"] == "Oslo", "call", "mail")).all()
    assert policy.act([{"town": pd.NA, "age": 3}, {"town": "Oslo", "age": 3}]).tolist() == ["mail", "call"]
    assert policy.act(table.iloc[3]) == policy.act(table)[3]
    chances = [np.exp(policy.log_prob({"town": None, "age": 40}, offer)) for offer in ("call", "mail")]
    assert sum(chances) == pytest.approx(1)
    with pytest.raises(InputError, match="lacks 'age'"):
        policy.act({"town": "Oslo"})
    session = onnxruntime.InferenceSession(corral.export(bandit[1], "policy.onnx")[0])
    inputs = {"town": table["town"].fillna("").to_numpy(object), "age": table["age"].to_numpy(np.float32)}
    assert session.run(["action"], inputs)[0].tolist() == policy.act(table).tolist()


def test_a_run_without_an_env_says_how_to_judge_it(bandit, cli):
    status, _, err = cli("eval", bandit[1])
    assert status == 2 and "corral ope LOGS --policy RUN" in err
    assert cli("report", bandit[1], "--out", "report.html").status == 0


def fingerprints(codes, t=None):
    t = np.zeros(len(codes), int) if t is None else t
    return Fingerprints.of(codes[:, None], np.zeros((len(codes), 1)), t, np.zeros(np.count_nonzero(t == 0)))


@pytest.mark.parametrize("kinds", [6, 600, 10**7])
def test_seen_rows_are_left_out_or_warned_of_and_fresh_ones_are_not(kinds):
    rng = np.random.default_rng(0)
    old, is_seen = rng.integers(kinds, size=6000), rng.random(6000) < 0.75
    seen = SeenEpisodes(*fingerprints(old), is_seen)
    for rows in np.arange(6000), np.arange(500, 6000), np.flatnonzero(rng.random(6000) > 0.002):
        match = seen.find(fingerprints(old[rows]))
        assert not match.overlaps and (match.is_seen != is_seen[rows]).mean() < 0.01
    assert seen.find(fingerprints(rng.permutation(old))).is_seen.sum() == pytest.approx(is_seen.sum(), abs=3)
    for rows in rng.permutation(6000)[:5900], np.flatnonzero(rng.random(6000) > 0.2):
        match = seen.find(fingerprints(old[rows]))
        assert match.overlaps is not False or match.is_seen[is_seen[rows]].all()
        assert kinds == 6 or match.overlaps is not None
    for _ in range(20):
        match = seen.find(fingerprints(rng.integers(kinds, size=6000)))
        assert not match.overlaps and match.is_seen.mean() < 0.002


def test_an_episode_is_still_seen_once_it_has_grown_or_been_rounded():
    steps, is_seen = np.random.default_rng(0).random((300, 3)), np.arange(300) % 4 > 0
    seen = SeenEpisodes(*fingerprints(steps[:, :2].ravel(), np.arange(600) % 2), is_seen)
    steps[1:-1:2] += 1e-3
    assert (seen.find(fingerprints(steps.ravel(), np.arange(900) % 3)).is_seen == is_seen).all()


def test_newer_logs_keep_each_clusters_use_and_the_policys_inputs(bandit):
    newer = pd.concat(
        [offers(), offers(600, seed=1).assign(town="Bern", user=lambda rows: -1 - rows["user"])]
    )
    newer.to_csv("newer.csv", index=False)
    iql = config_of("iql", "newer.csv", **{"logs.columns": COLUMNS, "init_from": str(bandit[1])}).build()
    own, earlier = iql.policy.seen
    assert (own.is_seen[:3000] == earlier.is_seen).all() and iql.policy.act(["Oslo", 30]) == "call"
    with pytest.raises(InputError, match="holds episodes that the run trains on"):
        corral.train(config_of("iql", bandit[0], **{"logs.columns": COLUMNS, "eval.logs": "newer.csv"}))


def test_a_run_that_went_on_from_another_resumes_on_its_newer_logs(bandit):
    pd.concat([offers(300), offers(300, seed=1).assign(town="Bern")]).to_csv("newer.csv", index=False)
    keys = {"logs.columns": COLUMNS, "init_from": str(bandit[1]), "lr": 0.01}
    config = config_of("iql", "newer.csv", **keys, **UNJUDGED)
    assert config.build().advantage_scale == corral.Run(bandit[1]).metrics()[-1]["advantage_scale"]
    unbroken = corral.train(config.replace(stop={"steps": 4}), "unbroken")
    resumed = corral.resume(corral.train(config, "broken"), stop={"steps": 4})
    assert_same_state(*(find_policy(run.path, "latest").read_all() for run in (unbroken, resumed)))


def test_columns_are_never_taken_for_others_in_silence(capsys):
    rows = steering(60)
    logs = dict(zip("abc", rows.pop("obs").T, strict=True)) | rows
    keys = {"logs.columns.obs": "a,b,c", "eval.episodes": 0}
    alone = corral.train(config_of("bc", logs, **keys))
    with_env = corral.train(config_of("bc", logs, **keys, env="Pendulum-v1"))
    fresh = {key: values / 2 for key, values in logs.items()} | {"action_prob": np.ones(60)}
    renamed = {{"a": "x", "b": "y", "c": "z"}.get(key, key): values for key, values in fresh.items()}
    settings = {"target_mode": "stochastic", "estimators": ["is"]}
    corral.assess(renamed, alone, columns={"obs": "z,y,x"}, **settings)
    assert "reads z,y,x as a,b,c" in capsys.readouterr().err
    with pytest.raises(InputError, match="learned from obs=a,b,c, and here obs is c,b,a"):
        corral.assess(fresh, with_env, columns={"obs": "c,b,a"}, **settings)


def test_many_prices_stay_discrete_on_the_few_rows_that_choose():
    rng = np.random.default_rng(0)
    logs = {"obs": rng.random(800), "action": rng.integers(100, size=800) + 0.99, "reward": rng.random(800)}
    assert round(corral.load_policy(corral.train(config_of("bc", logs))).act([0.5]) % 1, 2) == 0.99


@pytest.mark.slow
def test_a_search_needs_no_env(bandit, cli):
    Path("recipe.yaml").write_text(config_of("iql", bandit[0], **{"logs.columns": COLUMNS}).to_yaml())
    status, out, _ = cli(
        "tune", "recipe.yaml", "--trials", 2, "--finalists", 1, "--repeats", 2, "--out", "search"
    )
    assert status == 0 and "held-out logs" in out and Path("search/best.yaml").exists()


def test_bc_learns_the_logged_frequencies_among_legal_actions(engine):
    masks = np.repeat([[True, True, True], [True, False, True]], 400, axis=0)
    logs = {"obs": np.zeros(800), "action": [0, 1, 1, 2] * 100 + [0, 2] * 200, "action_mask": masks}
    lr = {"start": 0.05, "end": 0}
    run = corral.train(config_of("bc", logs, **UNJUDGED, engine=engine, lr=lr, **{"stop.steps": 20}))
    policy = corral.load_policy(run)
    chances = [np.exp(policy.log_prob([0], action, mask=masks[0])) for action in range(3)]
    assert chances == pytest.approx([0.25, 0.5, 0.25], abs=0.03) and policy.act([0], mask=masks[-1]) != 1


def test_iqls_values_are_the_expectiles_and_its_policy_their_weights():
    """A first step leads to a state whose two actions pay 0 and 2. Rewards have a root mean square of 1."""
    logs = {"episode": np.arange(800) // 2, "obs": [0, 1] * 400, "action": [0, 0, 1, 1] * 200}
    logs["reward"] = [0, 0, 0, 2] * 200
    keys = {"gamma": 0.5, "inverse_temperature": 0.5, "lr": {"start": 0.02, "end": 0}, "tau": 0.1}
    iql = config_of("iql", logs, **UNJUDGED, **keys, updates_per_step=100, **{"stop.steps": 15}).build()
    for _ in range(15):
        iql.step()
    values = iql.policy.network.values(iql.policy.preprocessor.read(np.float32([[0], [1]])))
    assert values.tolist() == pytest.approx([0.7, 1.4], abs=0.04)
    scale = np.sqrt((1.4**2 + 0.6**2) / 4)
    odds = np.exp(iql.policy.log_prob([1], 1) - iql.policy.log_prob([1], 0))
    assert (iql.advantage_scale, odds) == pytest.approx((scale, np.exp(0.5 * 2 / scale)), rel=0.08)


@both
@pytest.mark.parametrize("actions", ["discrete", "continuous", "several"])
def test_the_kernel_gives_the_gradient_of_the_loss(name, actions):
    rng = np.random.default_rng(0)
    action = {"discrete": rng.integers(3, size=300), "several": rng.integers(3, size=(300, 2))}
    logs = {"obs": rng.random((300, 2)), "action": action.get(actions, rng.random((300, 2)))}
    logs |= {"episode": np.arange(300) // 5, "reward": rng.random(300)}
    algorithm = config_of(name, logs, **UNJUDGED).build()
    assert [algorithm.step() for _ in range(2)][-1]["engine"] == "fused"
    batch = algorithm.logs.replay.sample(rng, 64, 1)[1].normalized(algorithm.policy.preprocessor)
    fused, plain = algorithm.learner.gradient(batch), algorithm.learner.torch_gradient(batch)
    assert fused.metrics == pytest.approx(plain.metrics, rel=1e-4) and algorithm.learner.kernel_agrees(batch)


def test_a_continuous_policy_is_learned_exported_and_judged():
    logs = steering() | {"action_prob": np.full(1500, 0.4)}
    run = corral.train(config_of("iql", logs, lr=0.01, **{"stop.steps": 30, "eval.episodes": 0}))
    policy, observations = corral.load_policy(run), np.float32([[-0.5, 0, 0], [0.5, 0, 0]])
    assert policy.act(observations)[:, 0] == pytest.approx([-0.5, 0.5], abs=0.2)
    session = onnxruntime.InferenceSession(corral.export(run, "policy.onnx")[0])
    assert session.run(["action"], {"obs": observations})[0] == pytest.approx(
        policy.act(observations), abs=1e-5
    )
    result = corral.assess(logs, run, target_mode="stochastic")
    assert (result.episodes, result.verdict) == (pytest.approx(375, abs=2), "better")


@both
def test_a_resumed_run_equals_an_unbroken_one(name, cartpole):
    config = config_of(name, cartpole, **UNJUDGED, lr={"start": 0.01, "steps": 4}, updates_per_step=10)
    unbroken = corral.train(config.replace(stop={"steps": 4}), "unbroken")
    resumed = corral.resume(corral.train(config, "broken"), stop={"steps": 4})
    assert_same_state(*(find_policy(run.path, "latest").read_all() for run in (unbroken, resumed)))


@both
def test_an_env_evaluates_and_needs_no_logs_later(name, cartpole, cli):
    Path("logs.parquet").write_bytes(Path(cartpole).read_bytes())
    keys = {"env": "CartPole-v1", "eval.episodes": 1, "lr": 0.01}
    run = corral.train(config_of(name, "logs.parquet", **keys), "run")
    assert corral.train(config_of(name, "logs.parquet", **keys, init_from="run")).metrics()
    assert "Every episode of these logs was used" in cli("ope", "logs.parquet", "--policy", run).err
    Path("logs.parquet").unlink()
    assert json.loads(cli("eval", run, "--episodes", 3, "--json").out)["mean"] > 60
    assert cli("record", run, "--episodes", 2, "--out", "new.parquet").status == 0
    result = corral.assess("new.parquet", run, target_mode="stochastic", estimators=["is"])
    assert result.mean_weight == pytest.approx(1, abs=1e-3)


@both
def test_an_own_loss_is_used(name, cartpole):
    class Mine(registry.algorithm_class(name)):
        def loss(self, batch, prediction):
            return super().loss(batch, prediction) | {"mine": torch.tensor(3.0)}

    assert (
        config_of(name, cartpole, **UNJUDGED, algorithm=Mine, updates_per_step=2).build().step()["mine_loss"]
        == 3
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "logs"),
        ("logs=a.csv", "logs.columns.reward=NAME"),
        ("logs=a.csv logs.columns.reward=bought", "logs.columns.obs=NAME"),
        ("logs=a.csv logs.columns={reward:bought}", "reward"),
        ("logs=a.csv logs.test_share=0.9", "leave a tenth"),
        ("logs=a.csv env.num_envs=2", "learns from logs"),
        ("logs=a.csv workers=2", "workers.count is for training in an env"),
        ("logs=a.csv env=CartPole-v1 env.bootstrap_on_success=true", "learns from logs"),
        (
            "logs=a.csv logs.columns.reward=user logs.columns.obs=user logs.columns.action=offer",
            "not known before",
        ),
        ("logs=none.csv", "none.csv"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(words, message, cli):
    offers(30).to_csv("a.csv")
    status, _, err = cli("train", "iql", *words.split())
    assert status == 2 and message in err and "Traceback" not in err and not Path("runs").exists()


def torques(policy):
    return policy.act(steering(100)["obs"].astype(np.float32)).clip(-0.95, 1.45)


def test_ppo_starts_with_the_offline_policys_actions_and_inputs():
    run = corral.train(config_of("iql", steering(), **UNJUDGED, lr=0.01, **{"stop.steps": 10}))
    ppo = corral.load_config(
        "ppo",
        env="Pendulum-v1",
        init_from=str(run.path),
        lr=1e-12,
        rollout_steps=64,
        **{"model.critic_hidden": [5]},
    ).build()
    ppo.step(), ppo.step()
    assert torques(ppo.policy) == pytest.approx(torques(corral.load_policy(run)), abs=1e-5)


def test_sac_imitates_the_offline_policy_and_strays_by_degrees():
    run = corral.train(config_of("iql", steering(), **UNJUDGED, lr=0.01, **{"stop.steps": 10}))
    keys = {"env": "Pendulum-v1", "lr": 0.01, "eval.episodes": 0, "stop.steps": 256, "report_steps": 64}
    config = corral.load_config("sac", init_from=str(run.path), warmup_steps=32, minibatch_size=32, **keys)

    def change(online):
        return np.abs(torques(corral.load_policy(online)) - torques(corral.load_policy(run))).mean()

    assert change(corral.resume(corral.train(config), stop={"steps": 512})) < 0.03
    assert change(corral.train(config.replace(anchor_steps=0))) > 0.1


def test_a_warm_start_that_does_not_fit_the_env_is_refused(bandit):
    with pytest.raises(InputError, match="Train it with this env"):
        small(init_from=str(bandit[1])).build()


def test_logs_fill_a_replay_buffer_once(caplog):
    obs = np.arange(28, dtype=np.float32).reshape(7, 4) / 100
    logs = {"episode": [0, 0, 0, 1, 1, 1, 1], "obs": obs, "action": [0, 1] * 3 + [0], "reward": range(1, 8)}
    pd.DataFrame(logs | {"obs": list(obs), "terminated": [0, 0, 1, 0, 0, 0, 0]}).to_parquet("a.parquet")
    env = {"id": "CartPole-v1", "kwargs": {}, "num_envs": 2}
    config = small_replay("dqn", env=env, gamma=0.5, replay={"logs": "a.parquet", "n_step": 2})
    replay = config.build().replay
    batch = replay.sample(np.random.default_rng(0), 200, 1)[1]
    found = set(
        zip(
            (25 * batch.observations[:, 0]).round().tolist(),
            batch.rewards.tolist(),
            batch.discounts.tolist(),
            strict=True,
        )
    )
    # The last row shows no outcome, and each env's ring takes three of the others.
    assert found == {(0, 2, 0.25), (1, 3.5, 0), (2, 3, 0), (3, 6.5, 0.25), (4, 8, 0.25), (5, 6, 0.5)}
    assert "which endings were successes" not in caplog.text
    config.replace(env={"bootstrap_on_success": True}).build()
    assert "which endings were successes" in caplog.text
    run = corral.train(config)
    Path("a.parquet").unlink()
    last = corral.resume(run, stop={"steps": 128}).metrics()[-1]
    assert last["replay_transitions"] == last["steps"] + 6


@pytest.mark.parametrize("form", ["hdf5", "arrow", "parquet"])
@pytest.mark.filterwarnings("ignore:.*is set to None", "ignore::UserWarning")
def test_a_minari_data_set_is_read_by_its_id_folder_or_object(form, monkeypatch):
    import minari

    from corral.data.logs import read_logs

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("sets").absolute()))
    env, buffers = gymnasium.make("CartPole-v1", max_episode_steps=12), []
    env.action_space.seed(0)
    for seed in range(12):
        observations, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            observation, *outcome, _ = env.step(action := env.action_space.sample())
            observations.append(observation), steps.append((action, *outcome))
        columns = dict(
            zip(
                ("actions", "rewards", "terminations", "truncations"),
                map(list, zip(*steps, strict=True)),
                strict=True,
            )
        )
        buffers.append(minari.data_collector.EpisodeBuffer(observations=observations, infos={}, **columns))
    dataset = minari.create_dataset_from_buffers("pole/random-v0", buffers, env, data_format=form)
    episodes = list(dataset.iterate_episodes())
    for source in "pole/random-v0", "sets/pole/random-v0", dataset:
        logs = read_logs(source, {})
        assert logs.episodes.is_ended.tolist() == [own.terminations[-1] for own in episodes]
        assert np.array_equal(
            logs.states.values[logs.next_states], np.concatenate([own.observations[1:] for own in episodes])
        )
        assert np.array_equal(logs.actions[:, 0], np.concatenate([own.actions for own in episodes]))
    assert corral.train(config_of("iql", "pole/random-v0", **UNJUDGED)).metrics()
