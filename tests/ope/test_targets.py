import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from helpers import python, small, small_a3c, small_replay, snapshot, toy
from hypothesis import given
from hypothesis import strategies as st
from toys import OBSERVATION_SPACES

import corral
from corral import InputError
from corral.control.spaces import log_values as values
from corral.control.spaces.observations import ObservationCodec
from corral.data.logs import read_logs
from corral.ope.fqe.inputs import fqe_problem
from corral.ope.fqe.network import FeatureNetwork
from corral.ope.targets.base import Mode
from corral.ope.targets.candidates import load

WEIGHTED = ["is", "pdis", "wis", "wpdis"]
CARTPOLE = {"id": "CartPole-v1"}
SHORT_PENDULUM = {"id": "Pendulum-v1", "kwargs": {"max_episode_steps": 10}}
RUNS = {
    "ppo": lambda: small(env=CARTPOLE, lr=0.03),
    "a3c": lambda: small_a3c(env=SHORT_PENDULUM),
    "dqn": lambda: small_replay("dqn", epsilon=0.4).replace(env=CARTPOLE),
    "sac": lambda: small_replay("sac").replace(env=SHORT_PENDULUM),
}
OFFERS = {
    "country": ["fr", "de", "fr", "de"],
    "age": [20, 30, 40, 50],
    "action": ["tea", "coffee", "coffee", "tea"],
    "reward": [1, 2, 4, 8],
    "action_prob": [0.5] * 4,
}


def recorded(config, episodes=6, **options):
    run = corral.train(config, "run")
    return run, corral.record(run, "logs.parquet", episodes=episodes, **options)


@pytest.mark.parametrize("name", RUNS)
def test_fqe_takes_any_policy_and_its_next_value_is_the_brute_force_one(name):
    run, file = recorded(RUNS[name]())
    before, policy = snapshot("."), corral.load_policy(run)
    result = corral.assess(file, run, target_mode="stochastic")
    assert len(result.estimates) == 7 and result.ess == pytest.approx(6) and snapshot(".") == before
    assert [result.estimates[own].value for own in WEIGHTED] == pytest.approx([result.behavior_value] * 4)

    logs, rng = read_logs(file, {}), np.random.default_rng(0)
    target = load(run, None, "best", True).bind(Mode.parse("stochastic"), logs)
    problems = [fqe_problem(logs, target, 0.99, 10, rng) for _ in range(1 if target.sizes else 100)]
    torch.manual_seed(0)
    network, weights, state = FeatureNetwork(problems[0]), rng.standard_normal(193) / 10, logs.next_states[:1]
    if target.sizes:
        grid = coded = np.arange(2)[:, None]
    else:  # The density between the bounds, and any mass at them.
        grid = np.concatenate([[-2], np.linspace(-2, 2, 4001)[:-1] + 0.0005, [2]])[:, None]
        coded = ((grid - logs.actions.mean(0)) / logs.actions.std(0)).astype(np.float32)
    chances = np.exp(policy.log_prob(np.repeat(logs.states.values[state], len(grid), 0), grid))
    chances[1 : None if target.sizes else -1] *= 1 if target.sizes else 0.001
    q = (
        network(torch.from_numpy(problems[0].states[state]), torch.from_numpy(coded[None]))[0]
        .detach()
        .numpy()
        @ weights
    )
    expected = np.mean([network.expected(problem, state)[0] @ weights for problem in problems])
    spread = np.sqrt(chances @ (q - chances @ q) ** 2)
    assert expected == pytest.approx(chances @ q, abs=1e-5 if target.sizes else 0.1 * spread)


@pytest.mark.parametrize(("mode", "epsilon"), [(None, 0), ("epsilon:0.2", 0.2)])
def test_greedy_is_as_act_deploys_it(mode, epsilon):
    run, file = recorded(RUNS["dqn"](), episodes=30)
    frame, policy = pl.read_parquet(file), corral.load_policy(run)
    agrees = policy.act(np.array(frame["obs"].to_list())) == frame["action"].to_numpy()
    assert frame["action_prob"].to_numpy() == pytest.approx(np.where(agrees, 0.8, 0.2))
    expected = corral.assess(
        frame.with_columns(new=(1 - epsilon) * agrees + epsilon / 2), target_column="new"
    )
    result = corral.assess(file, policy, target_mode=mode, estimators=WEIGHTED)
    assert result.estimates == expected.estimates and result.target_mode == (mode or "greedy")


def test_a_deterministic_continuous_target_gets_fqe_and_a_reason(cli):
    recorded(RUNS["sac"]())
    result = json.loads(cli("ope", "logs.parquet", "--policy", "run", "--json").out)
    assert result["estimates"].keys() == {"dm"} and "has no density" in result["unavailable"]["wis"]
    assert (
        "needs discrete actions"
        in cli("ope", "logs.parquet", "--policy", "run", "--target-mode", "epsilon:0.1").err
    )
    frame = pl.read_parquet("logs.parquet")
    for change, message in [
        (
            {"obs": pl.col("obs").list.head(2), "next_obs": pl.col("obs").list.head(2)},
            "row 1, column 'obs': it has 2 numbers",
        ),
        (
            {"action": pl.when(pl.col("t") >= 3).then([25.0]).otherwise("action")},
            r"row 4, column 'action': \[25.0\] is outside",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            corral.assess(frame.with_columns(**change), "run")


@pytest.mark.parametrize(
    ("env", "changes", "mode"),
    [
        (toy("Recall"), {"model": {"lstm": 4}}, "stochastic"),
        (toy("Recall"), {"model": {"lstm": 4}}, "epsilon:0.5"),
        (toy("Masked", sizes=[3, 4]), {}, "epsilon:0.5"),
        (toy("Masked", source="observation"), {}, "stochastic"),
        (toy("strict", observations="nested", actions="multi_binary"), {}, "stochastic"),
        (toy("strict", observations="discrete"), {}, "epsilon:1"),
    ],
)
def test_a_policy_on_its_own_logs_has_weights_of_one(env, changes, mode):
    run, file = recorded(small(env=env, **changes), mode=mode)
    shuffled = pl.read_parquet(file).sample(fraction=1, shuffle=True, seed=0)
    result = corral.assess(shuffled, run, target_mode=mode, assume_ended=True)
    assert (result.ess, result.mean_weight) == pytest.approx((6, 1))
    assert "memory" in result.unavailable["dm"] if changes else len(result.estimates) == 7
    if env["kwargs"].get("sizes"):  # Two legal options in each of two choices.
        assert set(shuffled["action_prob"].round(9)) == {0.125, 0.625}


@given(st.sampled_from(["vector", "image", "scalar", "discrete", "nested", "pictures"]), st.integers(0, 99))
def test_observations_survive_the_logs(name, seed):
    from gymnasium import spaces

    pictures = spaces.Dict(a=spaces.Box(0, 255, (3, 12, 16), np.uint8), b=spaces.Box(-1, 1, (2,)))
    space = pictures if name == "pictures" else OBSERVATION_SPACES[name]()
    space.seed(seed)
    codec, observation = ObservationCodec(space), space.sample()
    logged = values.from_rows(codec, rows := codec.flatten(observation)[None])
    assert np.array_equal(codec.flatten_batch(values.to_batch(space, logged)), rows)
    assert name != "pictures" or np.array_equal(logged[0], spaces.flatten(space, observation))


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: {"tea": (tea := np.where(rows[:, 0] == "fr", 0.75, 0.5)), "coffee": 1 - tea},
        lambda rows: [
            {"tea": 0.75, "coffee": 0.25} if c == "fr" else {"coffee": 0.5, "tea": 0.5} for c, _ in rows
        ],
        lambda rows: [[0.25, 0.75] if country == "fr" else [0.5, 0.5] for country, _ in rows],
    ],
)
def test_a_function_of_named_contexts_and_actions(function):
    result = corral.assess(OFFERS, function, columns={"obs": ["country", "age"]}, estimators=["is"])
    assert result.estimates["is"].value == pytest.approx((1.5 * 1 + 2 + 0.5 * 4 + 8) / 4)


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (lambda rows: [0.5, 0.5], {}, "called with a batch"),
        (lambda rows: 1 / 0, {}, "ZeroDivisionError"),
        (lambda rows: np.ones((len(rows), 2)), {}, "row 1, column 'obs': lambda gives 1.0, 1.0"),
        (lambda rows: np.ones((len(rows), 3)) / 3, {}, "do not line up"),
        ("uniform:1", {}, "from the logs' 2"),
        ("uniform", {"target_mode": "greedy"}, "is for a run or a function"),
        ("uniform", {"target_mode": "epsilon:2"}, "E from 0 to 1"),
        ("uniform", {"checkpoint": "latest"}, "is for a run"),
        ("uniform", {"gamma": 1.5}, "between 0 and 1"),
        ("uniform", {"horizon": 0}, "horizon must be"),
        ("uniform", {"estimators": ["wsi"]}, "Did you mean 'wis'"),
        ("nowhere", {}, "is not a run"),
        (7, {}, "cannot be a int"),
    ],
)
def test_a_bad_target_is_refused(policy, options, message):
    with pytest.raises(InputError, match=message):
        corral.assess(OFFERS, policy, **options)


def test_the_command_ranks_candidates_without_torch(cli):
    pl.DataFrame(
        {"action": [0, 1] * 100, "reward": [0, 1] * 100, "action_prob": 0.5, "new": [0.8, 0.2] * 100}
    ).write_csv("a.csv")
    Path("mine.py").write_text("def bold(rows): return [[0.1, 0.9]] * len(rows)")
    words = ["ope", "a.csv", "--target-column", "new", "--policy", "uniform", "--policy", "mine.py:bold"]
    code = "import sys; from corral.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    ranking = json.loads(python(code, *words, "--json"))
    assert [(own["target"], own["verdict"]) for own in ranking["targets"]] == [
        ("mine.py:bold", "better"),
        ("uniform", "cannot tell"),
        ("new", "worse"),
    ]
    assert [own["estimates"]["wis"]["value"] for own in ranking["targets"]] == pytest.approx([0.9, 0.5, 0.2])
    text = cli(*words).out
    assert all(part in text for part in ("Ranked by wpdis", "Verdict   worse.", "mine.py:bold, stochastic"))
    assert "greedy" in cli("ope", "a.csv", "--policy", "mine.py:bold", "--target-mode", "greedy").out


def test_record_writes_whole_episodes_and_overwrites_nothing(cli):
    corral.train(small(env={**toy("Counter"), "kwargs": {}}), "run")
    assert (
        cli("record", "run", "eval.num_envs=2", "--episodes", 3, "--out", "out/a.parquet").out
        == "out/a.parquet\n"
    )
    frame = pl.read_parquet("out/a.parquet")
    assert (
        frame["episode"].unique().to_list() == [0, 1, 2]
        and (frame["terminated"] | frame["truncated"]).sum() == 3
    )
    within = frame.with_columns(after=pl.col("obs").shift(-1).over("episode")).drop_nulls()
    assert within["after"].equals(within["next_obs"], check_names=False)
    for words, message in [
        (["--out", "out/a.parquet"], "already exists"),
        (["--out", "b.csv"], "not Parquet"),
        (["--out", "b.parquet", "--mode", "greedy"], "greedy policy"),
    ]:
        outcome = cli("record", "run", "--episodes", 1, *words)
        assert outcome.status == 2 and message in outcome.err


@pytest.mark.parametrize("estimator", ["wpdis", "dm"])
def test_a_run_is_evaluated_on_logs(estimator):
    _, file = recorded(RUNS["ppo"]())
    settings = {
        "episodes": 1,
        "deterministic": False,
        "logs": {"path": file, "estimator": estimator, "gamma": 0.9},
    }
    run = corral.train(RUNS["ppo"]().replace(seed=1, eval=settings))
    row, expected = (
        run.metrics()[-1],
        corral.assess(file, run, gamma=0.9, target_mode="stochastic", estimators=WEIGHTED),
    )
    assert (row["eval_wis"], row["eval_wis_low"]) == (
        expected.estimates["wis"].value,
        expected.estimates["wis"].low,
    )
    assert row["eval_return"] == row[f"eval_{estimator}"] and ("eval_dm" in row) == (estimator == "dm")
    with pytest.raises(InputError, match="row 1, column 'obs'"):
        corral.train(small(eval=settings), "unfit")
    assert not Path("unfit").exists()


def test_a_success_is_recorded_as_an_ending_even_where_training_bootstraps_on_it():
    run = corral.train(small(env=toy("Bandit") | {"bootstrap_on_success": True}))
    logs = pl.read_parquet(corral.record(run, "logs.parquet", episodes=20))
    assert logs["reward"].max() == 1 and logs["terminated"].all()


def test_one_runs_checkpoint_cannot_stand_for_several_runs():
    with pytest.raises(corral.InputError, match="one run's checkpoint"):
        corral.rank("logs.csv", ["a", "b"], checkpoint="a/checkpoints/step-1")
