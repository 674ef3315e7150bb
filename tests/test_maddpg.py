import gc
import json
import sys
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import optimizer_of, small_replay, toy, weights
from hypothesis import given
from hypothesis import strategies as st
from pettingzoo.test import parallel_api_test
from pettingzoo.utils.conversions import parallel_to_aec
from toys import Party

import corral
from corral import InputError, preflight
from corral.control.envs.teams.two_step import TwoStep
from corral.functional.distributions import Categorical

OPTIONS = {
    "plain": {},
    "state": {"critic_input": "state", "local_critics": ["cook"]},
    "shared": {"share_parameters": ["guest"], "replay": {"n_step": 3, "prioritized": True}},
    "matd3": {"twin_critics": True, "actor_delay": 2, "target_noise": 0.2},
    "independent": {"local_critics": True, "share_parameters": True},
}


def party(**changes):
    return small_replay("maddpg", **changes)


def stored(maddpg):
    rows = maddpg.replay._is_transition.nonzero()[0]
    return maddpg.replay.transitions(rows, np.ones(len(rows), np.float32))


def targets(maddpg, batch):
    preprocessor = maddpg.policy.preprocessor
    return maddpg._targets(batch.normalized(preprocessor).to_tensors(preprocessor))


def gradients(maddpg, batch):
    maddpg.rng = np.random.default_rng(0)
    metrics, errors = maddpg.learner.gradient(batch.normalized(maddpg.policy.preprocessor))
    return (
        metrics,
        errors.tolist(),
        [optimizer.gradients.tolist() for optimizer in maddpg.learner.optimizers.values()],
    )


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.floats(0.3, 3), st.integers(0, 99))
def test_a_relaxed_sample_is_one_hot_with_the_gradient_of_its_softmax(sizes, temperature, seed):
    torch.manual_seed(seed)
    logits, noise, upstream = torch.randn(3, 5, sum(sizes))
    sample = Categorical(logits.requires_grad_(), sizes).relaxed_sample(noise, temperature)
    parts = (logits + noise).split(sizes, 1)
    assert torch.equal(sample, torch.cat([part == part.amax(1, keepdim=True) for part in parts], 1).float())
    soft = torch.cat([(part / temperature).softmax(1) for part in parts], 1)
    torch.testing.assert_close(
        *(torch.autograd.grad((way * upstream).sum(), logits) for way in (sample, soft))
    )


@pytest.mark.parametrize("n_step", [1, 3])
def test_who_is_paid_and_who_bootstraps(n_step):
    maddpg = party(env={"num_envs": 1}, report_steps=4, gamma=0.5, replay={"n_step": n_step}).build()
    metrics, batch = maddpg.step(), stored(maddpg)
    shares = {"host": 4, "guest_0": 4, "guest_1": 6, "cook": 12}
    assert {name: metrics[f"episode_return_{name}"] for name in shares} == shares and metrics[
        "episode_return"
    ] == 26
    present = maddpg.envs.spec.split_masks(batch.masks).present
    assert present.astype(int).tolist() == [[1, 1, 0, 1], [1, 1, 0, 1], [1, 0, 1, 1], [1, 0, 1, 0]]
    first = {1: ([1, 2, 0, 4], [0.5, 0.5, 0, 0.5]), 3: ([1.5, 3, 0, 6], [0.25, 0, 0, 0.25])}[n_step]
    assert batch.rewards.tolist() == [first[0], [1, 2, 0, 4], [1, 0, 3, 4], [1, 0, 3, 0]]
    assert (batch.discounts * present).tolist() == [
        first[1],
        [0.5, 0, 0, 0.5],
        [0.5, 0, 0.5, 0.5],
        [0.5, 0, 0.5, 0],
    ]
    assert maddpg.envs.spec.split(batch.next_observations)[3][2, 0] == 3  # The cook's final observation.
    assert maddpg.policy.agents["guest_1"].normalizer.mean[0] == 2.5


@pytest.mark.parametrize("option", OPTIONS)
def test_no_loss_target_or_critic_input_uses_an_absent_agent(option, engine):
    maddpg = party(**OPTIONS[option], engine=engine).build()
    maddpg.step(), maddpg.step()
    maddpg.updates += 1  # So that delayed actors have their turn.
    team, batch = maddpg.envs.spec, stored(maddpg)
    expected = gradients(maddpg, batch)
    assert "policy_loss" in expected[0]
    now, then = team.split_masks(batch.masks), team.split_masks(batch.next_masks)
    actions = np.split(batch.actions, np.cumsum(team.action_widths), axis=1)
    for agent, (present, known) in enumerate(
        zip(now.present.T, (then.present | then.truncated).T, strict=True)
    ):
        team.split(batch.observations)[agent][~present] = actions[agent][~present] = 7
        team.split(batch.next_observations)[agent][~known] = batch.rewards[~present, agent] = 7
    assert gradients(maddpg, batch) == expected

    before = targets(maddpg, batch)
    team.split(batch.next_observations)[3][then.truncated[:, 3]] = 7
    maddpg.rng = np.random.default_rng(0)
    moved = targets(maddpg, batch)
    team.split(batch.next_observations)[3][then.truncated[:, 3]] = 0
    maddpg.rng = np.random.default_rng(0)
    assert (moved != targets(maddpg, batch)).any(dim=1).tolist() == [False, False, False, True]
    assert before.isfinite().all()


@pytest.mark.parametrize(
    ("option", "part", "affected"),
    [
        ("plain", 0, [0, 1, 2, 3]),
        ("independent", 0, [0]),
        ("state", 0, []),
        ("state", 3, [3]),
        ("state", 4, [0, 1, 2]),
    ],
)
def test_what_each_critic_sees(option, part, affected):
    seen = []

    class Watching(corral.MADDPG):
        def loss(self, batch, prediction):
            seen.append((batch.agents, prediction.values[0]))
            return super().loss(batch, prediction)

    maddpg = party(algorithm=Watching, **OPTIONS[option]).build()
    maddpg.step()
    batch = stored(maddpg)
    maddpg.learner.gradient(batch.normalized(maddpg.policy.preprocessor))
    maddpg.envs.spec.split(batch.observations)[part][:] += 1
    maddpg.learner.gradient(batch.normalized(maddpg.policy.preprocessor))
    (agents, before), (_, after) = seen
    assert agents[before != after].unique().tolist() == affected


def test_an_actor_learns_only_through_its_own_critic():
    class OnlyHost(corral.MADDPG):
        def loss(self, batch, prediction):
            return prediction.policy_values[batch.agents == 0]

    maddpg = party(algorithm=OnlyHost).build()
    before = {name: weights(policy)[1:] for name, policy in maddpg.policy.agents.items()}
    critics = optimizer_of(maddpg, "critics").parameters.clone()
    maddpg.step(), maddpg.step()
    assert [n for n, p in maddpg.policy.agents.items() if not torch.equal(weights(p)[1:], before[n])] == [
        "host"
    ]
    assert torch.equal(critics, optimizer_of(maddpg, "critics").parameters)


def test_matd3_delays_its_actors_and_takes_the_lower_target():
    maddpg = party(**OPTIONS["matd3"], gamma=0.5).build()
    maddpg.step(), maddpg.step()
    assert (optimizer_of(maddpg, "critics").count, optimizer_of(maddpg, "actors").count) == (8, 4)
    target = maddpg.learner.targets["critics"]
    for parameter in target.parameters():
        parameter.zero_()
    for twin, value in zip(target.twins, (5, 3), strict=True):
        for critic in twin:
            critic.layers[-1].bias.fill_(value)
    batch = stored(maddpg)
    np.testing.assert_allclose(targets(maddpg, batch).T, batch.rewards + 3 * batch.discounts)


def test_a_group_shares_one_policy_when_loaded_too():
    policy = corral.load_policy(corral.train(party(**OPTIONS["shared"])))
    assert policy.agents["guest_0"] is policy.agents["guest_1"] and len(policy.network) == 3
    observations, infos = Party().reset(seed=0)
    masks = {"guest_0": [0, 1, 0]}
    actions = policy.act(observations, mask=masks)
    assert (
        actions.keys() == infos.keys() and policy.log_prob(observations, actions, mask=masks)["guest_0"] == 0
    )
    assert np.array_equal(policy.act({"host": observations["host"]})["host"], actions["host"])
    with pytest.raises(InputError, match="Did you mean 'host'"):
        policy.act({"hots": observations["host"]})


def test_eval_gives_each_agents_return_and_a_chosen_sum(cli):
    corral.train(party(eval={"metric": "return_guest+cook", "episodes": 2}), "run")
    score = json.loads(cli("eval", "run", "--episodes", 3, "--json").out)
    assert (score["mean"], score["means"]["return"], score["means"]["return_guest_1"]) == (22, 26, 6)
    assert "return 26, return_host 4, return_guest_0 4" in cli("eval", "run", "--episodes", 3).out


def test_memory_stays_flat_over_10000_episodes():
    maddpg = party(env={"id": "two_step", "num_envs": 100}, report_steps=2000, updates_per_step=1e-3).build()
    maddpg.step()
    while maddpg.collector.episodes.count < 9_000:
        maddpg.step()
    tracemalloc.start()
    sizes = []
    for _ in range(2):
        maddpg.step()
        # Python's cache of attributes keeps a few thousand of the names that Numba looks up at each call.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert (
        maddpg.collector.episodes.count > 10_000 and sizes[1] - sizes[0] < 20_000
    )  # Under 20 bytes an episode.


def test_the_two_step_game():
    parallel_api_test(TwoStep())
    payoffs = []
    for branch, first, second in np.ndindex(2, 2, 2):
        env = TwoStep()
        env.reset()
        env.step({"agent_0": branch, "agent_1": 0})
        payoffs.append(sum(env.step({"agent_0": first, "agent_1": second})[1].values()))
    assert payoffs == [7, 7, 7, 7, 0, 1, 1, 8]
    run = corral.train(corral.load_config("maddpg-two-step", stop={"steps": 8000}))
    assert corral.evaluate(run, checkpoint="latest").mean == 8


@pytest.mark.parametrize(
    "env",
    [
        {"id": "mpe2.simple_adversary_v3:env"},
        {"id": "mpe/simple_speaker_listener-v4", "kwargs": {"continuous_actions": True}},
        {"id": "mpe2:simple_tag_v4"},
        toy("Solo", name="Spot", flip=True),
        toy("Solo", name="Masked", source="observation", sizes=[3, 4]),
        toy("Solo", name="strict", observations="nested", actions="multi_binary"),
    ],
)
def test_any_env_trains(env):
    run = corral.train(party(env=env, eval={"episodes": 1}))
    row = run.metrics()[-1]
    assert row["updates"] == 16 and np.isfinite(row["loss"])
    assert row["eval_return"] == pytest.approx(sum(row[key] for key in row if key.startswith("eval_return_")))


def test_numbered_agents_are_saved_and_a_reward_that_is_not_learned_from_is_pointed_out(capsys):
    class Numbered(TwoStep):
        def __init__(self):
            super().__init__()
            self.possible_agents = list(np.arange(2))
            self.observation_space = self.action_space = lambda agent: spaces.Discrete(2)

        def step(self, actions):
            self.agents = self.agents[1:]
            return self._for_both(0), self._for_both(1), {}, {}, {}

    with pytest.warns(UserWarning, match="cannot be imported"):
        run = corral.train(party(env=Numbered))
    assert corral.load_policy(run).act({1: 0}).keys() == {1}
    assert "did not act in" in capsys.readouterr().err


def test_teams_step_in_workers():
    with closing(party(workers=2, env={"num_envs": 1}).build()) as maddpg:
        rows = [maddpg.step() for _ in range(2)]
    assert [rows[-1][key] for key in ("steps", "updates", "episodes", "episode_return_cook")] == [
        64,
        8,
        16,
        12,
    ]


def taking_turns():
    env = parallel_to_aec(TwoStep())
    env.unwrapped.metadata["is_parallelizable"] = env.metadata["is_parallelizable"] = False
    return env


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": taking_turns}, "take turns"),
        ({"env": "simple_sprad_v4"}, "Did you mean 'simple_spread-v4'"),
        ({"env": toy("Bandit")}, "For one agent, use ppo"),
        ({"env": "two_step", "critic_input": "state"}, r"no state\(\)"),
        ({"env": "two_step", "target_noise": 0.2}, "is for Box actions"),
        ({"env": "simple_speaker_listener_v4", "share_parameters": True}, "no two agents of one group"),
        ({"share_parameters": "guest", "local_critics": "guest_0"}, "cannot share parameters"),
        ({"local_critics": ["guests"]}, "Did you mean 'guest'"),
        ({"eval": {"metric": "return_ghost"}}, "eval.metric names 'ghost'"),
    ],
)
def test_what_cannot_work_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        preflight.check(party(**changes))


def test_a_teams_success_can_be_the_metric():
    with closing(party(env=toy("Solo", name="Bandit"), eval={"metric": "success_at_end"}).build()) as maddpg:
        *_, biases = maddpg.policy.agents["solo"].network.actor.parameters()
        for action in (0, 1):
            biases.data[action] = 100 + 100 * action
            assert maddpg.evaluate(3, seed=0)["success_at_end"] == [action] * 3
