from collections import Counter

import goal_toys
import numpy as np
import pytest
from helpers import assert_same_state, small_replay

import corral
from corral import InputError
from corral.runtime.storage.policies import find_policy

BITS = {"id": "stable_baselines3.common.envs:BitFlippingEnv", "num_envs": 2}
STACK = {"name": "FrameStackObservation", "kwargs": {"stack_size": 2}}


def corridor(name="dqn", toy="Corridor", replay=None, **kwargs):
    env = {"id": f"{goal_toys.__file__}:{toy}", "kwargs": kwargs}
    return small_replay(name, env=env, gamma=0.5, replay={"hindsight": 1, "n_step": 1, **(replay or {})})


def relabelled(config, steps=3):
    """Each transition's place, goal, reward, discount and next place, within its episode."""
    algorithm = config.build()
    for _ in range(steps):
        algorithm.step()
    batch = algorithm.replay.sample(np.random.default_rng(0), 6000, 1)[1]
    start = batch.observations[:, 0] // 100 * 100
    assert (batch.observations[:, 1] == batch.next_observations[:, 1]).all()
    places = batch.observations[:, 0], batch.observations[:, 1], batch.next_observations[:, 0]
    place, goal, following = ((own - start).tolist() for own in places)
    return Counter(zip(place, goal, batch.rewards.tolist(), batch.discounts.tolist(), following, strict=True))


def by_hand(length, n_step, ends_at_goal, falls=False):
    for place in range(length):
        for goal in range(place + 1, length + 1):
            last = min(place + n_step, goal if ends_at_goal else length)
            reward = -sum(0.5**k for k in range(last - place) if place + k + 1 != goal)
            is_over = (ends_at_goal and last == goal) or (falls and last == length)
            yield place, goal, reward, 0 if is_over else 0.5 ** (last - place), last


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize(
    ("kwargs", "length", "ends_at_goal", "falls"),
    [
        ({}, 6, False, False),
        ({"ending": "stated"}, 6, True, False),
        ({"ending": "stated", "goal": 4}, 4, True, False),
        ({"ending": "silently", "goal": 4}, 4, True, False),
        ({"ending": "overruled", "goal": 4}, 6, False, False),
        ({"pit": 3}, 3, False, True),
        ({"ending": "stated", "pit": 3}, 3, True, True),
    ],
)
def test_relabelled_transitions_are_those_worked_out_by_hand(kwargs, length, ends_at_goal, falls, n_step):
    """The buffer has wrapped, and holds two envs."""
    found = relabelled(corridor(replay={"n_step": n_step, "size": 45}, **kwargs))
    assert set(found) == set(by_hand(length, n_step, ends_at_goal, falls))


def test_future_goals_are_uniform_and_the_rest_keep_their_own():
    found = relabelled(corridor(replay={"hindsight": True}))
    goals = Counter()
    for (place, goal, *_), count in found.items():
        goals[goal] += count * (place == 2)
    shares = [goals[goal] / goals.total() for goal in (3, 4, 5, 6, 50)]
    assert shares == pytest.approx([0.2] * 5, abs=0.04)


def test_a_running_episode_gives_only_the_goals_that_it_has_reached():
    assert set(relabelled(corridor().replace(report_steps=8), steps=1)) == set(by_hand(4, 1, False))


def test_a_success_that_is_bootstrapped_ends_no_relabelled_step():
    config = corridor(ending="stated", goal=4).replace(env={"bootstrap_on_success": True})
    assert set(relabelled(config)) == set(by_hand(4, 1, False))


def test_the_normaliser_clips_no_relabelled_goal():
    dqn = corridor(goal=10**6).build()
    dqn.step()
    batch = dqn.replay.sample(np.random.default_rng(0), 500, 1)[1]
    assert np.abs(dqn.policy.normalizer(batch.observations)).max() < 3


def test_stacked_images_are_whole_in_relabelled_steps():
    dqn = corridor(toy="Filmed", replay={"frame_stack": 2, "n_step": 3}).build()
    dqn.step()
    batch = dqn.replay.sample(np.random.default_rng(0), 200, 1)[1]
    places = dqn.envs.spec.observation_codec.floats(batch.next_observations)[:, 0] % 100
    assert (batch.next_observations[:, -1] == places).all() and len(set(places)) > 3
    assert (batch.next_observations[:, -2] == places - 1).all()


def test_endings_that_a_dense_reward_cannot_explain_bring_a_warning(capsys):
    corridor(toy="Distances", goal=4, reports=False).build().step()
    assert "A dense reward does not show" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["dqn", "sac", "td7"])
def test_each_algorithm_resumes_with_hindsight(name):
    config = corridor(name, ending="silently", goal=4, is_continuous=name != "dqn")
    run = corral.resume(corral.train(config), stop={"steps": 128})
    state = find_policy(run.path, "latest").read_all()
    assert (
        state["replay"]["endings"] == state["replay"]["arrivals"] > 20
        and run.metrics()[-1]["engine"] == "fused"
    )
    assert_same_state(state["policy"], corral.load_policy(run, "latest").state_dict())
    assert corral.evaluate(run, episodes=2).mean == -3


@pytest.mark.slow
def test_workers_step_the_envs_and_hindsight_has_its_own():
    config = corridor(ending="stated").replace(workers={"count": 2}, stop={"steps": 64})
    assert corral.train(config).metrics()[-1]["q"] < 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: small_replay("dqn", replay={"hindsight": True}), "a Dict with achieved_goal"),
        (lambda: small_replay("maddpg", replay={"hindsight": True}), "one agent"),
        (lambda: corridor(bonus=0.5), "paid -0.5, and its compute_reward gives -1"),
        (lambda: corridor(toy="Distances", goal=4), "give the env compute_terminated"),
        (lambda: corridor().replace(env={"wrappers": [STACK]}), "no wrapper has stacked"),
        (lambda: corridor().replace(env={"schedule": {"_goal": {"start": 1, "end": 3}}}), "env.schedule"),
    ],
)
def test_an_env_whose_goals_cannot_be_swapped_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        corral.train(config())


@pytest.mark.parametrize("space", [{}, {"discrete_obs_space": True}])
def test_hindsight_solves_a_task_that_is_too_sparse_without_it(space):
    bits = 4 if space else 9
    config = corral.load_config("dqn", env=BITS | {"kwargs": {"n_bits": bits, **space}}, threads=1, lr=2e-3)
    config = config.replace(stop={"steps": 6000}, epsilon=0.2, gamma=0.9, eval={"episodes": 0})
    run = corral.train(config.replace(replay={"hindsight": True, "n_step": 1}))
    assert corral.evaluate(run, episodes=40).means["success_once"] >= 0.85
