"""Wrappers, another env for evaluation, callbacks in recipes, and the hints for other libraries' keys."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same_state, needs, small, small_a3c, small_replay, toy

import corral
from corral.control.networks.mlp import MLP

HERE = Path(__file__).resolve()
STACK = {"name": "FrameStackObservation", "kwargs": {"stack_size": 3}}


class Pay(gym.RewardWrapper):
    def __init__(self, env, times=1, plus=0):
        super().__init__(env)
        self.times, self.plus = times, plus

    def reward(self, reward):
        return reward * self.times + self.plus


class Wage(gym.Env):
    """Pays the same at each of four steps."""

    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, wage=1.0, rates=None, file=None):
        if file is not None:
            wage = float(file.read_text()) * (rates * 2).astype(rates.dtype)[1, 0]
        self.wage = wage

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(2, np.float32), self.wage, self.steps == 4, False, {}


class StopAt(corral.Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_evaluation(self, row):
        row["doubled"] = 2 * row["eval_return"]
        return row["steps"] >= self.steps


def pay(**kwargs):
    return {"name": f"{HERE}:Pay", "kwargs": kwargs}


def wages(**env):
    return small(env={"id": f"{HERE}:Wage", **env}, eval={"episodes": 2})


def returns(run):
    row = run.metrics()[-1]
    return row["episode_return"], row["eval_return"], corral.evaluate(run, episodes=2).mean


@pytest.mark.parametrize("workers", [0, 1])
def test_wrappers_apply_in_order_wherever_the_env_runs(workers):
    config = wages(wrappers=[pay(plus=2), pay(times=10)]).replace(workers=workers)
    assert returns(corral.train(config)) == (4 * (1 + 2) * 10,) * 3


def test_wrappers_apply_in_the_workers_of_a_replay_algorithm():
    env = {"id": f"{HERE}:Wage", "wrappers": [pay(times=3)]}
    assert corral.train(small_replay("dqn", env=env, workers=1)).metrics()[-1]["episode_return"] == 12


def test_a_wrapped_env_gets_no_twin_and_its_policy_takes_wrapped_observations(capsys):
    run = corral.train(small(env={"id": "CartPole-v1", "wrappers": [STACK, "FlattenObservation"]}))
    assert "because it has env.wrappers" in capsys.readouterr().err
    assert corral.load_policy(run).observation_space.shape == (12,)
    assert run.config.env.wrappers[0].kwargs == {"stack_size": 3}


def test_a_vector_env_gets_the_vector_wrapper_of_that_name():
    env = toy("counters", mode="NEXT_STEP") | {
        "wrappers": {"name": "ClipReward", "kwargs": {"max_reward": -1}}
    }
    row = small(env=env).build().step()
    assert row["episode_return"] == pytest.approx(-row["episode_length"])


@needs("video")
def test_a_video_shows_the_wrapped_env():
    short = {"name": "TimeLimit", "kwargs": {"max_episode_steps": 3}}
    run = corral.train(small(env={"id": "Pendulum-v1", "wrappers": [STACK, short]}))
    assert corral.evaluate(run, episodes=1, video="one.mp4").means["length"] == 3
    from imageio_ffmpeg import count_frames_and_secs

    assert count_frames_and_secs("one.mp4")[0] == 3


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"wrappers": ["FrameStack"]}, "Did you mean 'FrameStackObservation'"),
        ({"wrappers": ["FrameStackObservation"]}, "FrameStackObservation cannot wrap this env.*stack_size"),
        ({"wrappers": ["builtins:id"]}, "id must return the wrapped env, not int"),
        ({"wrappers": [{"name": "TimeLimit", "steps": 3}]}, "Unknown key 'env.wrappers.0.steps'"),
        ({"wrappers.0.kwargs.size": 3}, "must be given as a whole list"),
        ({"wrappers": [STACK], "compiled": True}, "cannot run compiled: it has env.wrappers"),
        pytest.param({"id": "ALE/Pong-v5", "wrappers": [STACK]}, "batched simulator", marks=needs("atari")),
        ({"kwargs": {"table": np.zeros(10_001)}}, "at most 10,000 entries"),
        ({"kwargs": {"table": {"$array": ["float32", [3], [1]]}}}, r"not \[dtype, shape, entries\]"),
    ],
)
def test_an_env_that_cannot_be_made_is_refused(env, message):
    with pytest.raises(corral.InputError, match=message):
        small(env=env).build()


def test_wrappers_and_callbacks_count_as_code_that_a_run_names():
    run = corral.train(
        wages(wrappers=[pay()]).replace(log={"callbacks": {"name": StopAt, "kwargs": {"steps": 1}}})
    )
    with pytest.raises(corral.InputError, match=r"log.callbacks.0.name=.*env.wrappers.0.name="):
        corral.resume(run, trust_code=False)


@pytest.mark.parametrize("key", ["env.wrappers", "eval.env"])
def test_a_change_of_wrappers_or_of_the_evaluations_env_is_another_task(key, capsys):
    run = corral.train(wages())
    value = [pay(times=-1)] if key == "env.wrappers" else {"kwargs": {"wage": -1}}
    corral.resume(run, stop={"steps": 128}, **{key: value})
    assert f"a change in {key}," in capsys.readouterr().err
    assert corral.evaluate(run, episodes=2).steps == 128


@pytest.mark.parametrize(
    ("changes", "score"),
    [({"kwargs": {"wage": 5}}, 4 * 5 * 3), ({"wrappers": []}, 4 * 2), ({"wrappers": None}, 4 * 2 * 3)],
)
def test_evaluation_plays_its_own_env(changes, score):
    config = wages(kwargs={"wage": 2}, wrappers=[pay(times=3)]).replace(eval={"env": changes})
    assert returns(corral.train(config)) == (4 * 2 * 3, score, score)


def test_an_override_that_the_evaluations_env_hides_is_refused():
    run = corral.train(wages().replace(eval={"env": {"kwargs": {"wage": 5}}}))
    with pytest.raises(corral.InputError, match=r"eval\.env\.kwargs\.wage replaces it"):
        corral.evaluate(run, env={"kwargs": {"wage": 7}})
    assert corral.evaluate(run, episodes=2, eval={"env": {"kwargs": {"wage": 7}}}).mean == 28


@pytest.mark.parametrize("flags", [(), ("--dry-run",)])
def test_an_evaluations_env_with_other_spaces_is_refused_before_training(cli, flags):
    outcome = cli("train", "ppo-cartpole", "eval.env=Acrobot-v1", *flags)
    assert "eval.env does not fit the policy: its observation space is" in outcome.err
    assert not Path("runs").exists()


def test_arrays_and_paths_reach_the_env_as_such_from_a_stored_run():
    Path("wage.txt").write_text("0.5")
    run = corral.train(wages(kwargs={"rates": np.int16([[1, 2], [3, 4]]), "file": Path("wage.txt")}))
    assert returns(run) == (4 * 0.5 * 6,) * 3
    assert run.config.env.arguments()["rates"].dtype == np.int16


def test_a_callback_in_a_recipe_sees_evaluations_and_stops_the_run():
    callbacks = [{"name": f"{HERE}:StopAt", "kwargs": {"steps": 64}}]
    run = corral.train(wages().replace(eval={"every_steps": 32}, log={"callbacks": callbacks}))
    assert [(row["steps"], row["doubled"]) for row in run.metrics()] == [(32, 8), (64, 8)]
    assert corral.evaluate(run, episodes=2, checkpoint="latest").steps == 64
    assert corral.resume(run, stop={"steps": 999}).metrics()[-1]["steps"] == 96


@pytest.mark.parametrize(
    ("entry", "message"),
    [("StopAt", "file.py:Class"), (f"{HERE}:StopAt", "cannot make StopAt"), (f"{HERE}:Wage", "subclass")],
)
def test_a_dry_run_refuses_a_callback_that_cannot_be_made(cli, entry, message):
    assert message in cli("train", "ppo-cartpole", f"log.callbacks=[{entry}]", "--dry-run").err


def test_debug_shows_the_traceback_of_an_env_that_fails_to_start(cli):
    words = "train", "ppo", f"env={HERE}:Wage", "env.kwargs.file=3"
    assert "Traceback" not in cli(*words).err
    assert "float(file.read_text())" in cli(*words, "--debug").err


@pytest.mark.parametrize(
    ("recipe", "key", "hint"),
    [
        ("ppo-cartpole", "n_steps", "rollout_steps"),
        ("dqn-cartpole", "n_steps", "replay.n_step"),
        ("sac-pendulum", "batch_size", "minibatch_size"),
        ("ppo-cartpole", "model.fcnet_hiddens", "model.hidden"),
        ("ppo-cartpole", "policy_kwargs", "model"),
        ("grpo-arithmetic", "num_generations", "group_size"),
    ],
)
def test_another_librarys_key_is_translated(recipe, key, hint):
    with pytest.raises(corral.InputError, match=f"In Corral that is {hint}\\.$"):
        corral.load_config(recipe, **{key: 4})


def test_every_hint_names_a_key_that_exists():
    for kinds in (corral.PPOConfig, corral.DQNConfig), (corral.GRPOConfig, corral.SFTConfig):
        keys = {key for kind in kinds for key, _ in kind.dotted_fields()}
        keys |= {key.rpartition(".")[0] for key in keys}
        hints = {hint.split()[0].rstrip(",") for own in kinds[0].foreign_keys.values() for hint in own}
        assert hints and hints <= keys
    with pytest.raises(corral.InputError) as caught:
        corral.load_config("ppo-cartpole", buffer_size=4)
    assert "replay" not in str(caught.value)


def widths(module):
    return {mlp.shape[1:-3] for mlp in module.modules() if isinstance(mlp, MLP)}


@pytest.mark.parametrize("name", ["ppo", "a3c", "sac", pytest.param("maddpg", marks=needs("multiagent"))])
@pytest.mark.parametrize(("actor", "critic"), [((4,), (400, 400)), ((400, 400), ())])
def test_critics_take_widths_of_their_own_on_the_fused_engine(name, actor, critic, tmp_path):
    make = {"ppo": small, "a3c": small_a3c}.get(name, partial(small_replay, name))
    found = {}

    class Look(corral.Callback):
        def on_start(self, run, algorithm):
            networks = algorithm.learner.networks
            found["critic"] = widths(networks.get("critics") or networks["policy"].critic)

    run = corral.train(
        make(model={"hidden": actor, "critic_hidden": critic}), tmp_path / "a", callbacks=[Look()]
    )
    assert found["critic"] == {critic}
    assert run.metrics()[-1]["engine"] == "fused"  # So its gradient has matched torch's.
    assert actor in widths(corral.load_policy(run).network)
    with pytest.raises(corral.InputError, match=r"model\.critic_hidden"):
        corral.resume(run, model={"critic_hidden": [5]}, stop={"steps": 200})
    if run.config.algorithm in ("sac", "maddpg"):  # Their policies hold no critics, so others can start anew.
        corral.train(run.config.replace(init_from=run.path, model={"critic_hidden": [5]}))


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", pytest.param("maddpg", marks=needs("multiagent"))])
def test_a_saved_policy_loads_and_starts_a_run_that_takes_its_shape(name, tmp_path, capsys):
    plain = (small if name == "ppo" else partial(small_replay, name))()
    defaults = corral.load_config(name, env=plain.env)
    plain = plain.replace(model=defaults.model, normalize_observations=defaults.normalize_observations)
    shape = {"hidden": (5, 6), "activation": "elu", "layer_norm": True}
    shape |= {"dueling": not plain.model.dueling} if name == "dqn" else {"critic_hidden": (7,)}
    first = plain.replace(model=shape, normalize_observations=not plain.normalize_observations)
    policy = corral.load_policy(corral.train(first))
    policy.save(tmp_path / "policy")
    assert_same_state(corral.load_policy(tmp_path / "policy").state_dict(), policy.state_dict())
    with pytest.raises(corral.InputError, match="already exists"):
        policy.save(tmp_path / "policy")

    second = plain.replace(init_from=tmp_path / "policy")
    assert_same_state(second.build().policy.state_dict(), policy.state_dict())
    assert "their defaults become model.hidden=[5, 6] model.activation=elu" in capsys.readouterr().err
    run = corral.resume(corral.train(second), stop={"steps": 128})
    assert (run.config.model, run.config.normalize_observations) == (
        first.model,
        first.normalize_observations,
    )
    with pytest.raises(corral.InputError, match=r"model\.hidden was \[5, 6\], and here is \[9\]"):
        second.replace(model={"hidden": [9]}).build()


def test_init_from_imports_no_network_that_only_its_run_names():
    run = corral.train(small(model={"hidden": [64, 64], "network": "torch.nn:Linear"}))
    with pytest.raises(corral.InputError, match=r"model\.network was"):
        small(model={"hidden": [64, 64]}, init_from=run.path).build()


@pytest.mark.parametrize("name", ["minigrid", "lunarlander", "minatar"])
def test_recipes_with_wrappers_train(name):
    pytest.importorskip({"lunarlander": "Box2D"}.get(name, name))
    sizes = {"env.num_envs": 2, "rollout_steps": 8, "stop.steps": 16, "eval.episodes": 1}
    policy = corral.load_policy(corral.train(corral.load_config(f"ppo-{name}", **sizes)))
    assert (
        policy.observation_space.shape == {"minigrid": (147,), "lunarlander": (4, 8), "minatar": (400,)}[name]
    )


class Flags(Wage):
    """Draws its step in red. With `closes`, the user closes the window at that frame."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1000}
    shown, closes = [], None

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        import pygame

        if window := pygame.display.get_surface():
            Flags.shown.append((window.size, window.get_at((0, 0)).r))
        if len(Flags.shown) == Flags.closes:
            pygame.event.post(pygame.event.Event(pygame.QUIT))
        return np.full((2, 3, 3), [self.steps, 0, 0], np.uint8)


@needs("video")
def test_render_shows_episodes_until_the_window_is_closed(monkeypatch, cli):
    run = corral.train(small(env=Flags))
    for name in "DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER":
        monkeypatch.delenv(name, raising=False)
    assert "--render needs a display" in cli("eval", run.path, "--render").err
    monkeypatch.setenv("SDL_VIDEODRIVER", "offscreen")
    assert corral.evaluate(run, episodes=2, render=True).mean == 4
    assert Flags.shown == [((3, 2), step) for step in (0, 1, 2, 3, 0, 1, 2)]
    monkeypatch.setattr(Flags, "closes", 9)
    assert corral.evaluate(run, render=True).episodes == 100 and len(Flags.shown) == 9
