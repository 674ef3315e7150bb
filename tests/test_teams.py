"""PPO on teams: rollouts by role, central critics, turns, and the kinds of env."""

from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same_state, small, small_replay, toy, weights
from pettingzoo import AECEnv, ParallelEnv

import corral
from corral import preflight
from corral.control.collect.turns import link

HERE = Path(__file__).resolve()
RAW = {"normalize_observations": False, "normalize_rewards": False}


def here(name, /, **kwargs):
    return {"id": f"{HERE}:{name}", "kwargs": kwargs}


class Alone(ParallelEnv):
    """A Gymnasium env as a team of one."""

    possible_agents, metadata = ["only"], {}

    def __init__(self, name):
        self.inner = limited(name)
        self.observation_space = lambda _: self.inner.observation_space
        self.action_space = lambda _: self.inner.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["only"]
        return tuple({"only": part} for part in self.inner.reset(seed=seed))

    def step(self, actions):
        results = self.inner.step(actions["only"])
        self.agents = [] if results[2] or results[3] else self.agents
        return tuple({"only": part} for part in results)


def limited(name):
    return gym.make(name, max_episode_steps=13)


class Relay(AECEnv):
    """a moves at steps 0, 1 and 4, and b at 2 and 3. Step t pays a 10^t, and b twice that. Each sees t."""

    possible_agents, metadata = ["a", "b"], {}

    def __init__(self, ending="terminations"):
        self.ending = ending

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.float32([self.t])

    def reset(self, seed=None, options=None):
        self.t, self.agents, self.agent_selection = 0, ["a", "b"], "a"
        self.rewards, self._cumulative_rewards = {"a": 0, "b": 0}, {"a": 0, "b": 0}
        self.terminations, self.truncations = {"a": False, "b": False}, {"a": False, "b": False}
        self.infos = {"a": {}, "b": {}}

    def step(self, action):
        if self.t == 5:
            return self._was_dead_step(action)
        assert action in (0, 1)
        self.rewards = {"a": 10**self.t, "b": 2 * 10**self.t}
        self.infos[self.agent_selection] = {"moves": 1}
        self.t += 1
        self.agent_selection = "aabbab"[self.t]
        setattr(self, self.ending, dict.fromkeys("ab", self.t == 5))
        return None


class Pair(gym.Env):
    """Two agents in Gymnasium's tuples. Each is paid its action, and the second may not take 2."""

    n_agents = 2
    observation_space = spaces.Tuple([spaces.Box(0, 3, (1,))] * 2)
    action_space = spaces.Tuple([spaces.Discrete(3)] * 2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._look()

    def step(self, actions):
        assert actions[1] != 2
        self.t += 1
        observations, info = self._look()
        return observations, list(actions), False, self.t == 3, info

    def _look(self):
        return (np.float32([self.t]),) * 2, {"action_mask": ([1, 1, 1], [1, 1, 0]), "cost": 1.0}


def rollouts_of(algorithm):
    with algorithm.learner.training(1):
        return algorithm.collector.collect_by_role()[0]


def column(rollout, field, index=0):
    return getattr(rollout, field)[:, index][rollout.valid[:, index]]


def value(policy, *inputs):
    return policy.values(np.float32([inputs]), policy.initial_state(1))[0]


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("changes", [{"engine": "fused"}, {"engine": "torch"}, {"model": {"lstm": 4}}])
def test_a_team_of_one_gets_the_weights_of_plain_ppo(name, changes):
    plain, team = (small(env=here(kind, name=name), **changes).build() for kind in ("limited", "Alone"))
    for _ in range(4):
        assert plain.step()["steps"] == team.step()["steps"]
    # A team's values come from a batch of another size, which on some CPUs BLAS rounds differently.
    rounding = 0 if changes == {"engine": "fused"} else 1e-7
    torch.testing.assert_close(weights(plain.policy), weights(team.policy), atol=rounding, rtol=0)
    if not rounding:
        assert_same_state(plain.policy.state_dict(), team.policy.agents["only"].state_dict())


def test_linking_matches_a_plain_loop():
    rng = np.random.default_rng(0)
    for _ in range(50):
        acts, (values, finals), rewards = rng.random((9, 4)) < 0.5, rng.random((2, 9, 4)), rng.random((8, 4))
        terminated, truncated = rng.integers(7, size=(8, 4)) == np.array([0, 1])[:, None, None]
        linked = link(acts, values, rewards, terminated, truncated, finals[:8])
        assert not linked.is_whole[~acts[:8]].any()
        for start, env in zip(*acts[:8].nonzero(), strict=True):
            stops = terminated[:, env] | truncated[:, env] | acts[1:, env]
            end = next((t for t in range(start, 8) if stops[t]), None)
            assert linked.is_whole[start, env] == (end is not None)
            assert linked.rewards[start, env] == pytest.approx(
                rewards[start : 8 if end is None else end + 1, env].sum()
            )
            if end is not None:
                assert linked.terminated[start, env] == terminated[end, env]
                assert linked.ended[start, env] == (terminated | truncated)[end, env]
                assert (
                    linked.next_values[start, env]
                    == (finals[end] if truncated[end, env] else values[end + 1])[env]
                )


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_only_agents_who_acted_reach_a_batch(engine):
    ppo = small(env=toy("Party"), rollout_steps=8, engine=engine, critic="central", **RAW).build()
    rollouts = dict(zip(ppo.policy.agents, rollouts_of(ppo), strict=True))
    seen = {name: column(own, "observations")[:, 0].tolist() for name, own in rollouts.items()}
    assert seen == {
        "host": [0, 1, 2, 3] * 2,
        "guest_0": [0, 1] * 2,
        "guest_1": [2, 3] * 2,
        "cook": [0, 1, 2] * 2,
    }
    assert column(rollouts["guest_0"], "terminated").tolist() == [False, True] * 2
    assert column(rollouts["cook"], "rewards").tolist() == [4] * 6
    assert column(rollouts["guest_1"], "actions").tolist() == [[2]] * 4
    # After its own 3 numbers, host's critic sees 2 of each other agent, and who is there.
    at_step_2 = column(rollouts["host"], "observations")[2]
    assert at_step_2[[3, 4, 5, 7]].tolist() == [0, 0, 2, 2] and at_step_2[9:].tolist() == [0, 1, 1]


def test_an_absent_agent_is_in_no_statistic():
    ppo = small(env=toy("Party"), rollout_steps=8).build()
    ppo.step(), ppo.step()
    counts = {name: (own.normalizer.count, own.normalizer.mean[0]) for name, own in ppo.policy.agents.items()}
    assert counts == {"host": (16, 1.5), "guest_0": (8, 0.5), "guest_1": (8, 2.5), "cook": (12, 1)}


@pytest.mark.parametrize("ending", ["terminations", "truncations"])
@pytest.mark.parametrize("steps", [1, 3, 10])
def test_a_transition_runs_to_the_players_next_turn_across_rollouts(ending, steps):
    ppo = small(env={**here("Relay", ending=ending), "num_envs": 1}, rollout_steps=steps, **RAW).build()
    rollouts = [rollouts_of(ppo) for _ in range(30 // steps)]
    expected = {"a": ([0, 1, 4], [1, 1110, 10000], [1, 4, 5]), "b": ([2, 3], [200, 22000], [3, 5])}
    for role, (name, (times, rewards, next_times)) in enumerate(expected.items()):
        found = {
            field: np.concatenate([column(own[role], field) for own in rollouts]).ravel()
            for field in ("observations", "rewards", "ended", "terminated", "next_values")
        }
        assert found["observations"].tolist() == times * 6 and found["rewards"].tolist() == rewards * 6
        assert found["ended"].tolist() == [time == 5 for time in next_times] * 6
        assert (found["terminated"] == found["ended"] & (ending == "terminations")).all()
        wanted = np.array([value(ppo.policy.agents[name], time) for time in next_times] * 6)
        counts = ~found["terminated"]
        np.testing.assert_allclose(found["next_values"][counts], wanted[counts], atol=1e-5)


def test_an_info_that_stays_from_move_to_move_counts_once():
    ppo = small(env=here("Relay"), log={"info": ["moves"]}).build()
    assert ppo.step()["info_moves"] == 5 and ppo.evaluate(2, 0)["moves"] == [5, 5]


def test_values_approach_the_returns_of_a_players_own_turns():
    config = small(env=here("Relay"), clip_rewards=True, gamma=0.5, lr=0.01, stop={"steps": 6000}, **RAW)
    agents = corral.load_policy(corral.train(config)).agents
    assert [value(agents["a"], t) for t in (0, 1, 4)] == pytest.approx([1.75, 1.5, 1], abs=0.08)
    assert [value(agents["b"], t) for t in (2, 3)] == pytest.approx([1.5, 1], abs=0.08)


@pytest.mark.parametrize(
    "changes",
    [
        {"env": toy("Party"), "critic": "central", "share_parameters": ["guest"]},
        {"env": toy("Party"), "critic": "central", "critic_input": "state"},
        {"env": "tictactoe_v3", "self_play": True, "share_parameters": True, "model": {"convolutions": []}},
    ],
)
def test_both_engines_train_alike_and_resume(changes):
    found = []
    for engine in "fused", "torch":
        run = corral.train(small(engine=engine, **changes))
        assert run.metrics()[-1]["engine"] == engine
        found.append(weights(corral.load_policy(run)))
    torch.testing.assert_close(*found, atol=2e-4, rtol=0)
    with closing(run.config.build()) as first, closing(run.config.build()) as second:
        first.step(), first.step()
        second.load_state_dict(first.state_dict())
        assert_same_state(first.state_dict(), second.state_dict())
    assert corral.resume(run, stop={"steps": 128}).metrics()[-1]["steps"] == 128


def test_a_central_critic_lets_agents_take_the_risk_together():
    config = small(env="two_step", critic="central", lr=0.003, entropy_coef=0.3, eval={"episodes": 2})
    run = corral.train(config.replace(env={"num_envs": 16}, minibatch_size=64, stop={"steps": 4000}))
    assert run.metrics()[-1]["eval_return"] >= 7


@pytest.mark.parametrize("make", [small, lambda **keys: small_replay("maddpg", **keys)])
def test_a_gymnasium_env_with_tuples_is_a_team(make):
    config = make(
        env=here("Pair"), log={"info": "cost"}, lr=0.003, eval={"episodes": 2}, stop={"steps": 1500}
    )
    row = corral.train(config).metrics()[-1]
    assert (row["eval_return_agent_0"], row["eval_return_agent_1"], row["info_cost"]) == (6, 3, 3)


@pytest.mark.parametrize("env", ["lbforaging:Foraging-8x8-2p-2f-coop-v3", "rware:rware-tiny-2ag-v2"])
def test_foraging_and_warehouses_train(env):
    config = small(
        env=env, critic="central", share_parameters=True, eval={"episodes": 1, "max_episode_steps": 20}
    )
    assert list(corral.load_policy(corral.train(config)).agents) == ["agent_0", "agent_1"]


def test_agents_that_share_an_lstm_each_remember_their_own_episode():
    run = corral.train(small(env=here("Pair"), share_parameters=True, critic="central", model={"lstm": 4}))
    team, alone = corral.load_policy(run), corral.load_policy(run).agents["agent_1"]
    mask = dict.fromkeys(team.agents, (1, 1, 1))
    for t in range(3):
        team.act({"agent_0": np.float32([3]), "agent_1": np.float32([t])}, mask=mask)
        alone.act(np.float32([t]), mask=[1, 1, 1])
    np.testing.assert_array_equal(team.agents["agent_1"]._state, alone._state)


@pytest.mark.parametrize("env", [toy("Party"), here("Relay")])
def test_an_lstms_sequences_give_the_probabilities_that_it_acted_with(env):
    ppo = small(env=env, model={"lstm": 4}, rollout_steps=7, normalize_observations=False).build()
    for _ in range(3):
        for policy, rollout in zip(ppo.policy.roles, rollouts_of(ppo), strict=True):
            batch = rollout.to_batch(rollout.values, False)
            prediction = policy.predict(batch._make(map(torch.as_tensor, batch)))
            np.testing.assert_allclose(prediction.log_probs.detach(), batch.log_probs, atol=1e-5)
            np.testing.assert_allclose(prediction.values.detach(), batch.values, atol=1e-5)
            is_first = batch.observations[:, 0] == 0
            assert not batch.recurrent_states[is_first].any()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize("backend", ["process", "ray"])
def test_workers_play_teams_and_games(engine, backend):
    workers = {"count": 2, "backend": backend}
    party = small(env=toy("Party"), critic="central", critic_input="state", workers=workers, engine=engine)
    game = small(
        env="tictactoe_v3", self_play=True, model={"convolutions": []}, workers=workers, engine=engine
    )
    with closing((party if engine == "fused" else game).build()) as ppo:
        rows = [ppo.step() for _ in range(2)]
        assert [row["steps"] for row in rows] == [64, 128] and rows[1]["engine"] == engine
        policy = ppo.policy.roles[0]
        rollout = rollouts_of(ppo)[0]
        batch = rollout.to_batch(rollout.values, False)
        prediction = policy.predict(batch._make(map(torch.as_tensor, batch)))
        # A move that waited for its answer was sampled by the weights before.
        assert np.isclose(prediction.log_probs.detach(), batch.log_probs, atol=1e-5).mean() > 0.8
        np.testing.assert_allclose(prediction.values.detach(), batch.values, atol=1e-5)


def test_a_team_exports_and_makes_a_video():
    import onnxruntime

    run = corral.train(small(env="simple_speaker_listener_v4", critic="central", **{"env.compiled": False}))
    files = corral.export(run, "team.onnx")
    assert [file.name for file in files] == ["team.listener_0.onnx", "team.speaker_0.onnx"]
    observations = np.random.default_rng(0).normal(size=(50, 11)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession(files[0]).run(None, {"obs": observations})
    assert actions.tolist() == corral.load_policy(run).agents["listener_0"].act(observations).tolist()
    corral.evaluate(run, episodes=1, video="team.gif", eval={"max_episode_steps": 3})
    assert Path("team.gif").stat().st_size > 1000


def test_logs_hold_each_agents_own_transitions():
    import polars as pl

    run = corral.train(small(env=here("Relay", ending="truncations")))
    logs = pl.read_parquet(corral.record(run, "turns.parquet", episodes=3)).filter(episode=2)
    assert logs.select("agent", "t", "obs", "reward", "next_obs", "truncated").rows() == [
        ("a", 0, [0], 1, [1], False),
        ("a", 1, [1], 1110, [4], False),
        ("a", 2, [4], 10000, [5], True),
        ("b", 0, [2], 200, [3], False),
        ("b", 1, [3], 22000, [5], True),
    ]
    agent, row = corral.load_policy(run).agents["b"], logs.row(4, named=True)
    assert np.log(row["action_prob"]) == pytest.approx(agent.log_prob(row["obs"], row["action"]), abs=1e-5)

    run = corral.train(small_replay("maddpg"))
    logs = pl.read_parquet(corral.record(run, "party.parquet", episodes=20))
    totals = dict(logs.group_by("agent").agg(pl.col("reward").sum() / 20).rows())
    assert totals == {"host": 4, "guest_0": 4, "guest_1": 6, "cook": 12}
    cook = logs.filter(agent="cook")
    result = corral.assess(
        cook, corral.load_policy(run).agents["cook"], target_mode="stochastic", gamma=1, estimators=["is"]
    )
    assert result.estimates["is"].value == pytest.approx(12, rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"critic": "central"}, "critic is for an env with several agents"),
        ({"self_play": True}, "self_play is for an env with several agents"),
        ({"eval": {"metric": "win"}}, "eval.metric=win is for an env with several agents"),
        ({"critic_input": "state"}, "needs critic=central"),
        ({"self_play": {"pool_size": 3}}, "Add self_play=true"),
        ({"env": "simple_sprad_v4"}, "Did you mean 'simple_spread-v4'"),
        ({"env": here("Relay"), "critic": "central"}, "no observations to join"),
        ({"env": here("Pair"), "critic": "central", "critic_input": "state"}, r"no state\(\)"),
        ({"env": here("Pair"), "self_play": True, "log": {"info": ["win"]}}, "Take it out of log.info"),
        ({"env": here("Pair"), "eval": {"metric": "win"}}, "needs eval.opponents"),
        ({"env": here("Pair"), "eval": {"metric": "return_ghost"}}, "names 'ghost'"),
        ({"env": here("Pair"), "eval": {"metric": "success_once"}}, "is for envs of one agent"),
        (
            {"env": here("Pair"), "self_play": True, "eval": {"metric": "return_agent_0"}},
            "would score them too",
        ),
        ({"env": here("Pair"), "eval": {"opponents": "nowhere"}}, "takes random, file.py:function or a run"),
        ({"env": here("Alone", name="CartPole-v1"), "self_play": True}, "at least two agents"),
        ({"env": toy("Party"), "share_parameters": ["host"]}, "no two agents of one group"),
    ],
)
def test_what_cannot_work_is_refused_by_a_dry_run(changes, message):
    with pytest.raises(corral.InputError, match=message):
        preflight.check(small(**changes))


@pytest.mark.parametrize("name", ["a3c", "dqn", "sac"])
def test_algorithms_for_one_agent_point_to_those_for_teams(name):
    with pytest.raises(corral.InputError, match="ppo or maddpg"):
        corral.load_config(name, env=here("Pair"), workers=0).build()
