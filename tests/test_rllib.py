import json
from pathlib import Path

import pytest
from gymnasium import spaces
from helpers import TOYS, small_replay

import corral
from corral import preflight
from corral.regress import suite

PONG = """
pixels with memory:
    env: PongDeterministic-v4
    run: A3C
    stop: {episode_reward_mean: 18, timesteps_total: 5000000}
    config:
        framework: torch
        num_workers: 16
        rollout_fragment_length: 20
        lr: 0.0001
        vf_loss_coeff: 0.5
        preprocessor_pref: rllib
        model:
            use_lstm: true
            conv_activation: elu
            dim: 42
            grayscale: true
            zero_mean: false
            conv_filters: [[32, [3, 3], 2], [32, [3, 3], 2], [32, [3, 3], 2], [32, [3, 3], 2]]
"""
TEAM = """
team:
    env: ray.rllib.examples.env.two_step_game.TwoStepGame
    run: contrib/MADDPG
    stop: {sampler_results/episode_reward_mean: 7.2, timesteps_total: 20000}
    config:
        env_config: {actions_are_logits: true}
        replay_buffer_config: {min_size_for_sampling: 100}
        num_workers: 0
        multiagent:
            policies: {first: [null, null, null, {agent_id: 0}], second: [null, null, null, {agent_id: 1}]}
"""


@pytest.fixture
def imported(cli):
    def run(text, *flags):
        Path("experiments.yaml").write_text(text)
        return cli("import-rllib", "experiments.yaml", "--out", "new", *flags)

    return run


def test_a3c_with_convolutions_and_an_lstm_imports_and_trains(imported):
    status, out, _ = imported(PONG)
    defaults, _, lost = out.partition("Not carried over")
    assert status == 0 and "entropy_coeff: 0.01" in defaults and "model.lstm_cell_size: 256" in defaults
    assert "config.framework: torch" in lost and "config.model.zero_mean: false" in lost
    config = corral.load_config("new/pixels-with-memory.yaml")
    assert (config.workers.count, config.rollout_steps, config.lr, config.stop.reward) == (16, 20, 1e-4, 18)
    assert config.env.id == "ALE/Pong-v5" and config.env.kwargs["repeat_action_probability"] == 0
    (case,) = suite.load("new/suite.yaml")
    assert (case.bar.reward, case.bar.within_steps) == (18, 5_000_000)

    run = corral.train(
        config.replace(workers=0, report_steps=40, stop={"steps": 40, "reward": None}, eval={"episodes": 0})
    )
    shapes = [tuple(weight.shape) for weight in corral.load_policy(run).network.state_dict().values()]
    # 42 shrinks to 21, 11 and 6 with RLlib's padding, and to 3 in the last layer, with Corral's own.
    assert shapes.count((32, 32, 3, 3)) == 3 and (4 * 256, 32 * 3 * 3) in shapes
    assert run.metrics()[-1]["updates"] == 2


def test_maddpg_imports_and_trains(imported):
    status, out, _ = imported(TEAM)
    assert status == 0 and "config.multiagent.policies.first" in out.partition("Not carried over")[2]
    config = corral.load_config("new/team.yaml")
    assert (config.lr, config.critic_lr, config.tau, config.minibatch_size) == (0.01, 0.01, 0.01, 1024)
    run = corral.train(config.replace(stop={"steps": 1000}))
    assert run.metrics()[-1]["updates"] == 9 and run.metrics()[-1]["eval_return"] in (0, 1, 7, 8)


def test_a_registered_env_needs_its_factory_and_then_its_suite_runs(imported, cli):
    text = "mine: {env: my_env, run: PPO, config: {num_workers: 0, train_batch_size: 128, num_sgd_iter: 1}}"
    assert "Give --env my_env=file.py:function" in imported(text).out
    assert imported(text).status == 2  # It overwrites nothing.
    assert (
        cli("import-rllib", "experiments.yaml", "--out", "mapped", "--env", f"my_env={TOYS}:pendulum").status
        == 0
    )
    status, out, _ = cli("regress", "mapped/suite.yaml", "--smoke", "--json")
    assert status == 0 and json.loads(out)["cases"][0]["trials"][0]["steps"] == 128


def test_grids_are_written_out_and_other_algorithms_are_named(imported):
    status, out, _ = imported(
        """
        ../grid:
            run: DQN
            config: {env: CartPole-v1, lr: {grid_search: [1e-3, 1e-4]}, n_step: 3, noisy: true}
        impala: {env: CartPole-v1, run: IMPALA}
        sac: {env: Pendulum-v0, run: SAC, stop: {training_iteration: 5}, config: {twin_q: false}}
        a2c: {env: CartPole-v1, run: A2C, config: {lr_schedule: [[0, 0.001], [1000, 0]]}}
        """
    )
    assert status == 0 and "impala: not imported. Corral has no IMPALA" in out
    assert all(
        key in out for key in ("config.noisy: true", "config.twin_q: false", "stop.training_iteration: 5")
    )
    configs = {case.name: corral.load_config(case.recipe) for case in suite.load("new/suite.yaml")}
    assert list(configs) == ["grid-1", "grid-2", "sac", "a2c"]
    assert [(own.lr, own.replay.n_step) for own in (configs["grid-1"], configs["grid-2"])] == [
        (1e-3, 3),
        (1e-4, 3),
    ]
    assert (configs["sac"].env.id, configs["a2c"].lr.steps) == ("Pendulum-v1", 1000)
    for config in configs.values():
        preflight.check(config)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("env: CartPole-v1\nrun: PPO", [], "each experiment's name"),
        ("a: {run: PPO}", [], "names no env"),
        ("a: {env: CartPole-v1, run: PPO, config: {lr: fast}}", [], "config.lr must be a number"),
        ("a: {env: CartPole-v1, run: PPO, config: {gamma: 7}}", [], "gamma"),
        ("a: {env: CartPole-v1, run: PPO, config: !!python/name:os.system }", [], "not valid YAML"),
        ("a: {env: my_env, run: PPO}", ["--env", "myenv=a.py:b"], "Did you mean 'my_env'"),
        (f"a: {{run: PPO, config: {{lr: {{grid_search: {[1] * 101}}}}}}}", [], "limit of 100"),
    ],
)
def test_a_bad_file_is_refused_and_nothing_is_written(imported, text, flags, message):
    status, _, err = imported(text, *flags)
    assert status == 2 and message in err and not Path("new").exists()


class InRLlibsStyle:
    """Two agents who are paid for choosing 1, for three steps."""

    observation_spaces = dict.fromkeys("ab", spaces.Discrete(4))
    action_spaces = dict.fromkeys("ab", spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return dict.fromkeys("ab", 0), {}

    def step(self, actions):
        self.t += 1
        return dict.fromkeys("ab", self.t), dict(actions), {"__all__": self.t == 3}, {"__all__": False}, {}


def test_the_docs_wrapper_makes_a_multi_agent_env_trainable():
    page = (Path(__file__).parents[1] / "docs/rllib.md").read_text()
    wrapper = page.partition("```python")[2].partition("```")[0]
    Path("own.py").write_text(
        f"{wrapper}\nfrom test_rllib import InRLlibsStyle\nmake = lambda: FromRLlib(InRLlibsStyle())"
    )
    run = corral.train(small_replay("maddpg", env="own.py:make", lr=0.01, stop={"steps": 600}))
    assert corral.evaluate(run, episodes=2).mean == 6


def test_values_mean_what_they_did_in_rllib_or_are_listed(imported):
    config = "{model: {use_lstm: no, fcnet_activation: linear}, env_config: {pay: {0: 1}, a.b: 2}}"
    status, out, _ = imported(
        f"a: {{env: my_env, run: PPO, stop: {{time_total_s: 604800}}, config: {config}}}"
    )
    (case,) = suite.load("new/suite.yaml")
    recipe = corral.load_config(case.recipe)
    assert status == 0 and "fcnet_activation: linear" in out.partition("Not carried over")[2]
    assert recipe.model.lstm is None and recipe.env.kwargs == {"pay": {0: 1}, "a.b": 2}


def test_each_recipe_starts_or_a_note_says_why_not(imported):
    status, out, _ = imported(
        """
        pong: {env: ALE/Pong-v5, run: SAC}
        cart: {env: CartPole-v1, run: SAC}
        swing: {env: Pendulum-v1, run: DQN}
        taxi: {env: Taxi-v2, run: DQN}
        reach: {env: Reacher-v2, run: PPO}
        kept: {env: CartPole-v0, run: PPO}
        gone: {env: Copy-v0, run: PPO}
        """
    )
    notes = {part.partition(":")[0]: part for part in out.split("\n\n")}
    assert status == 0 and all("not imported" in notes[name] for name in ("pong", "cart", "swing"))
    assert "Use DQN" in notes["cart"] and "does not start here" in notes["gone"]
    for name, env in {"taxi": "Taxi-v4", "reach": "Reacher-v5", "kept": "CartPole-v0"}.items():
        config = corral.load_config(f"new/{name}.yaml")
        assert config.env.id == env and "does not start" not in notes[name]
