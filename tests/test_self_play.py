"""Self-play, and matches against fixed opponents."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from helpers import small
from pettingzoo import ParallelEnv
from scipy import stats

import corral

HERE = Path(__file__).resolve()


class Bids(ParallelEnv):
    """One step. The higher of three bids wins 1 from the other. Each sees its own seat."""

    possible_agents, metadata = ["player_0", "player_1"], {}

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(3, start=4)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {"player_0": 0, "player_1": 1}, {}

    def step(self, actions):
        lead, self.agents = float(np.sign(actions["player_0"] - actions["player_1"])), []
        over = dict.fromkeys(self.possible_agents, True)
        return {"player_0": 0, "player_1": 1}, {"player_0": lead, "player_1": -lead}, over, {}, {}


class Handshake(Bids):
    """Both are paid if their bids differ, and neither can tell which seat it has."""

    def reset(self, seed=None, options=None):
        return dict.fromkeys(super().reset()[0], 0), {}

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, dict.fromkeys(rewards, abs(rewards["player_0"])), *rest


class EmptySeat(Bids):
    """A third player never comes, and the two who do both pay to play."""

    possible_agents = ["player_0", "player_1", "player_2"]

    def reset(self, seed=None, options=None):
        self.agents = ["player_0", "player_1"]
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, {name: reward - 5 for name, reward in rewards.items()}, *rest


class Tie(Bids):
    possible_agents = ["red_0", "red_1", "red_2", "blue_0"]

    def reset(self, seed=None, options=None):
        return dict.fromkeys(self.possible_agents, 0), super().reset()[1]

    def step(self, actions):
        self.agents = []
        return *(dict.fromkeys(actions, value) for value in (0, 0.1, True, False)), {}


def lowest(observation, mask, rng):
    return 4


def by_seat(observation, mask, rng):
    return 4 if observation == 0 else 6


def cheat(observation, mask, rng):
    return 7


def bids(**changes):
    return small(env={"id": f"{HERE}:Bids", "num_envs": 8}, **changes)


def always(policy, bid):
    for agent in policy.roles:
        last = agent.network.actor.layers[-1]
        last.weight.data[:], last.bias.data[:] = 0, -50
        last.bias.data[bid - 4] = 50


@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_frozen_opponents_moves_are_played_but_reach_no_batch(engine, share):
    self_play = {"enabled": True, "past_share": share}
    ppo = bids(self_play=self_play, engine=engine, rollout_steps=100, normalize_rewards=False).build()
    always(ppo.policy, 4)
    ppo.collector.pool.draw()
    always(ppo.policy, 6)
    rollouts, steps = ppo.collector.collect_by_role()
    actions, rewards = (
        np.concatenate([getattr(own, name)[own.valid] for own in rollouts]) for name in ("actions", "rewards")
    )
    assert set(actions.ravel()) == {2} and set(rewards) <= {0, 1}
    against_past = rewards.sum()  # It wins each of these, and draws with itself.
    assert len(actions) == 2 * steps - against_past and against_past / steps == pytest.approx(share, abs=0.06)
    assert rollouts[0].valid.sum() == pytest.approx(rollouts[1].valid.sum(), rel=0.2)
    ppo.collector.collect_by_role()
    assert sum(own.normalizer.count for own in ppo.policy.roles) == len(actions)


def test_the_pool_is_bounded_an_even_sample_and_saved():
    ppo = bids(self_play={"enabled": True, "pool_size": 3, "every_steps": 10}).build()
    bias, kept = ppo.policy.roles[0].network.actor.layers[-1].bias.data, []
    for _ in range(60):
        pool = type(ppo.collector.pool)(ppo)
        for ppo.steps in range(0, 100, 5):
            bias[0] = ppo.steps
            pool.draw()
        kept += [int(own["policies"][0]["weights"]["actor.layers.1.bias"][0]) for own in pool.policies]
    assert len(kept) == 180 and set(kept) == set(range(0, 100, 10))
    assert stats.chisquare(np.unique(kept, return_counts=True)[1]).pvalue > 0.01

    run = corral.train(bids(self_play={"enabled": True, "every_steps": 128}, stop={"steps": 256}))
    sizes = []

    class Look(corral.Callback):
        def on_start(self, run, algorithm):
            sizes.append(len(algorithm.collector.pool.policies))

    corral.resume(run, stop={"steps": 300}, callbacks=[Look()])
    assert sizes == [2]


def test_results_are_by_seat_and_of_the_policys_own_side():
    ppo = bids(eval={"opponents": [by_seat]}).build()
    always(ppo.policy, 5)
    means = {name: (np.mean(own), len(own)) for name, own in ppo.evaluate(9, 0).items()}
    assert means["return"] == (0, 10) and means["win"] == means["loss"] == (0.5, 10) and means["draw"][0] == 0
    assert means["loss_as_player_0"] == means["win_as_player_1"] == (1, 5)

    ppo = bids(self_play=True).build()
    always(ppo.policy, 6)
    assert np.mean(ppo.evaluate(600, 0)["win"]) == pytest.approx(2 / 3, abs=0.06)
    with pytest.raises(corral.InputError, match=r"cheat\(observation, mask, rng\) gave 7"):
        bids(eval={"opponents": cheat}).build().evaluate(2, 0)


def test_each_opponent_gets_figures_of_its_own():
    ppo = bids(eval={"opponents": [by_seat, lowest]}).build()
    always(ppo.policy, 5)
    means = {name: np.mean(own) for name, own in ppo.evaluate(8, 0).items()}
    assert means["win_as_player_0_against_by_seat"] == 0 and means["win_as_player_0_against_lowest"] == 1
    assert means["win_as_player_0"] == 0.5
    assert "win_as_player_0_against_random_2" in bids(eval={"opponents": ["random"] * 2}).build().evaluate(
        4, 0
    )
    with pytest.raises(corral.InputError, match=r"in brackets, as in \[random,a.py:b\]"):
        bids(eval={"opponents": "random,a.py:b"})


class MaskedByMethod(Bids):
    def action_masks(self):
        return [True, True, False]


def test_an_unused_mask_method_and_greedy_play_at_once_are_pointed_out(caplog):
    run = corral.train(bids(self_play=True))
    corral.evaluate(run, episodes=2, eval={"deterministic": False})
    assert "mixed strategy" not in caplog.text and "is not called" not in caplog.text
    corral.evaluate(run, episodes=2)
    small(env=f"{HERE}:MaskedByMethod").build()
    assert "mixed strategy" in caplog.text and "is not called" in caplog.text


def test_an_empty_seat_plays_no_game_and_rounding_decides_none():
    ppo = small(env=f"{HERE}:EmptySeat", eval={"opponents": lowest}).build()
    always(ppo.policy, 6)
    outcomes = ppo.evaluate(9, 0)
    assert outcomes["win"] == [1] * 6 and outcomes["return"] == [-4] * 6 and "win_as_player_2" not in outcomes
    assert small(env=f"{HERE}:Tie", eval={"opponents": "random"}).build().evaluate(4, 0)["draw"] == [1] * 4


def test_scores_are_compared_only_against_the_same_opponents(cli):
    implied, stated = bids(self_play=True), bids(eval={"opponents": "random"})
    assert implied.to_dict()["eval"] == stated.to_dict()["eval"]
    assert implied.task_identities() == stated.task_identities() != bids().task_identities()
    refusal = cli("tune", "ppo", f"env={HERE}:Bids", "--search", "self_play.enabled=true,false", "--out", "s")
    assert "changes how trials are evaluated" in refusal.err

    rival = corral.train(bids(stop={"steps": 64}), "rival")
    before = bids(eval={"opponents": rival}).task_identities()["eval.opponents.0"]
    Path("rival").rename("moved")
    config = bids(eval={"opponents": "moved"})
    assert config.task_identities()["eval.opponents.0"].matches(before)
    corral.resume("moved", stop={"steps": 512})
    assert not config.task_identities()["eval.opponents.0"].matches(before)


def test_one_run_plays_another(cli):
    weak = corral.train(bids(lr=1e-9), "weak")
    changes = {"self_play": True, "lr": 0.02, "stop.steps": 2000, "eval.episodes": 20, "eval.metric": "win"}
    strong = corral.train(bids(**changes), "strong")
    score = corral.evaluate(strong, episodes=400, eval={"opponents": weak})
    assert score.means["loss"] == 0 and score.low < 2 / 3 < score.high
    assert corral.evaluate(weak, episodes=100, eval={"opponents": [strong]}).means["win"] == 0
    out = cli("eval", "strong", "eval.opponents=weak").out
    assert "as player_0: win " in out and "as player_1: win " in out

    other = corral.train(small(env="two_step"))
    with pytest.raises(corral.InputError, match="not trained on a game with these agents"):
        corral.evaluate(strong, eval={"opponents": other})


def test_evaluation_points_out_when_sampling_does_far_better(capsys):
    run = corral.train(small(env=f"{HERE}:Handshake", share_parameters=True))
    assert corral.evaluate(run).mean == 0
    assert "With sampled actions this team scores 1." in capsys.readouterr().err
    corral.evaluate(corral.train(bids()))
    assert "With sampled actions" not in capsys.readouterr().err
