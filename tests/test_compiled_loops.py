"""Compiled loops give the very numbers of the Python loops, on any number of threads, and across a resume."""

import signal

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import python, small, small_replay, weights

import corral
from corral.control.collect.compiled_rollouts import CompiledStepper
from corral.control.collect.fused_rollouts import FusedStepper


class Lanes(corral.CompiledEnv):
    """Pays for the lane that is chosen, of which one is closed at random. The last lane may end the trip."""

    observation_space, action_space = gym.spaces.Box(0, 99, (2,)), gym.spaces.Discrete(4)
    state_size, max_episode_steps = 2, 9

    def __init__(self, closes_at=99):
        self.closes_at = closes_at

    def start(self, state, rng):
        state[0] = rng.integers(4)

    def advance(self, state, action, rng):
        if action == state[0] or state[1] == self.closes_at:
            raise ValueError("the road is closed")
        state[0], state[1] = rng.integers(4), state[1] + 1
        return 2.0 * action, action == 3 and rng.random() < 0.3

    def mask(self, state):
        return state[0] != 0, state[0] != 1, state[0] != 2, state[0] != 3


SHORT = {"kwargs": {"max_episode_steps": 13}, "num_envs": 3}
FALLING = {"start": 3e-3, "end": 1e-4, "steps": 500}
WIDE = {"model": {"hidden": [64, 64]}, "minibatch_size": 128}  # Enough for two threads.
PRIORITIES = {"prioritized": True, "beta": {"start": 0.2, "end": 1, "steps": 300}, "size": 90, "n_step": 3}
CASES = {
    "ppo": lambda: small(env={"id": "CartPole-v1", "num_envs": 19}, rollout_steps=70, lr=FALLING, **WIDE),
    "ppo_shards": lambda: CASES["ppo"]().replace(minibatch_size=700),
    "ppo_limits": lambda: small(env={"id": "Pendulum-v1", **SHORT}, minibatch_size=7),
    "ppo_kl_stop": lambda: small(env={"id": Lanes, "num_envs": 5}, target_kl=1e-4, epochs=8, lr=3e-3),
    "ppo_blas": lambda: small(
        env={"id": "Acrobot-v1", **SHORT}, model={"hidden": [380, 380]}, minibatch_size=64
    ),
    "a3c": lambda: corral.A3CConfig(
        env={"id": "CartPole-v1", **SHORT}, workers={"count": 0}, report_steps=60
    ),
    "dqn": lambda: small_replay(
        "dqn", env={"id": Lanes, "num_envs": 3}, replay=PRIORITIES, lr=FALLING
    ).replace(
        epsilon={"start": 1, "end": 0.1, "steps": 200}, target_every_updates=7, normalize_observations=True
    ),
    "dqn_bursts": lambda: small_replay(
        "dqn", env={"id": "CartPole-v1", **SHORT}, rollout_steps=4, **WIDE
    ).replace(updates_per_step=0.3, epsilon=0.3, target_every_updates=5),
    "sac": lambda: small_replay(
        "sac", env={"id": "Pendulum-v1", **SHORT}, clip_rewards=True, lr=FALLING, **WIDE
    ),
    "sac_priorities": lambda: small_replay(
        "sac", env="Pendulum-v1", replay=PRIORITIES, normalize_observations=True
    ),
}
every_case = pytest.mark.parametrize("case", CASES)


def rows_of(algorithm, count=4):
    rows = [algorithm.step() for _ in range(count)]
    return [{name: value for name, value in row.items() if not name.endswith("seconds")} for row in rows]


def assert_same_training(one, other):
    for got, expected in zip(rows_of(one), rows_of(other), strict=True):
        assert got["engine"] == "fused"
        assert got == {
            name: pytest.approx(v, rel=1e-12) if type(v) is float else v for name, v in expected.items()
        }
    assert one.updates > 3 and torch.equal(weights(one.policy), weights(other.policy))
    assert one.rng.bit_generator.state == other.rng.bit_generator.state


@every_case
def test_compiled_loops_are_the_python_loops(case, monkeypatch):
    compiled, plain = CASES[case]().build(), CASES[case]().build()
    plain.learner.compiled = None
    if stepper := getattr(plain.collector, "_stepper", None):
        assert isinstance(stepper, CompiledStepper)
        stepper._play = FusedStepper._play.__get__(stepper)
    assert_same_training(compiled, plain)

    def refuse(*_):
        raise AssertionError("a step was made from Python")

    compiled.envs.step = refuse
    compiled.learner.step = compiled.learner.step if case == "a3c" else refuse
    compiled.step()


@every_case
def test_the_number_of_threads_changes_nothing(case):
    assert_same_training(*(CASES[case]().replace(threads=threads).build() for threads in (1, 3)))


def test_some_cases_share_a_gradient_among_threads():
    kernels = [CASES[case]().build().learner.kernel for case in ("ppo", "ppo_shards", "sac", "dqn_bursts")]
    assert [(kernel.shard_count, kernel.width) for kernel in kernels] == [(1, 2), (2, 4), (1, 2), (2, 2)]


@pytest.mark.parametrize("case", [*CASES, "lstm"])
def test_a_resumed_run_is_the_unbroken_one(case):
    config = CASES["ppo_limits"]().replace(model={"lstm": 4}) if case == "lstm" else CASES[case]()
    row = config.build().step()["steps"]
    unbroken = corral.train(config.replace(stop={"steps": 5 * row}), "unbroken")
    corral.train(config.replace(stop={"steps": 2 * row}), "broken")
    resumed = corral.resume("broken", stop={"steps": 5 * row})
    assert torch.equal(weights(corral.load_policy("broken")), weights(corral.load_policy("unbroken")))
    for name in ("steps", "updates", "episodes", "episode_return", "loss"):
        assert resumed.metrics()[-1][name] == unbroken.metrics()[-1][name]


@pytest.mark.parametrize("case", ["ppo", "dqn_bursts", "sac"])
def test_a_nan_stops_a_compiled_loop_before_it_reaches_the_weights(case):
    algorithm = CASES[case]().build()
    rows_of(algorithm, 2)
    network = algorithm.learner.networks.get("critics", algorithm.policy.network)
    list(network.parameters())[-1].data[0] = float("nan")
    before, updates = weights(algorithm.policy), algorithm.updates
    with pytest.raises(corral.CorralError, match=f"loss is NaN or infinite at update {updates + 1}"):
        algorithm.step()
    assert algorithm.updates == updates
    torch.testing.assert_close(weights(algorithm.policy), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("case", ["ppo_limits", "sac"])
def test_an_action_that_is_not_finite_is_blamed_on_the_network(case):
    algorithm = CASES[case]().build()
    rows_of(algorithm, 2)
    algorithm.policy.network.actor.layers[-1].bias.data[0] = float("nan")
    with pytest.raises(corral.CorralError, match="network produced NaN"):
        algorithm.step()


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_an_env_that_fails_in_a_compiled_loop_leaves_a_run_worth_saving(name):
    env = {"id": Lanes, "num_envs": 2, "kwargs": {"closes_at": 8}}
    config = small(env=env, rollout_steps=2) if name == "ppo" else small_replay(name, env=env, warmup_steps=4)
    algorithm = config.build()
    with pytest.raises(Exception, match="the road is closed"):
        rows_of(algorithm, 20)
    assert algorithm.failed_intact and algorithm.updates


def test_a_subclass_that_explores_in_its_own_way_is_obeyed():
    class Leftist(corral.DQN):
        def _explore(self, observations, masks, is_warm_up):
            return np.zeros((len(masks), 1), np.float32)

    dqn = small_replay("dqn", env="CartPole-v1", algorithm=Leftist).build()
    rows_of(dqn)
    assert not dqn.replay.sample(dqn.rng, 200, 1)[1].actions.any()


def test_python_sees_a_signal_in_the_middle_of_a_long_call():
    dqn = small_replay("dqn", env="CartPole-v1").build()
    rows_of(dqn, 2)
    dqn.config, steps = dqn.config.replace(report_steps=10**9, stop={"steps": 10**9}), dqn.steps
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            dqn.step()
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert dqn.steps > steps and dqn.learner.optimizers["q"].count == dqn.updates


def test_the_loops_also_run_as_python(monkeypatch):
    code = """
import corral
for name, env in ("ppo", "CartPole-v1"), ("dqn", "CartPole-v1"), ("sac", "Pendulum-v1"):
    own = {"epochs": 1} if name == "ppo" else {"warmup_steps": 8, "report_steps": 20}
    config = getattr(corral, f"{name.upper()}Config")
    trained = config(env=env, model={"hidden": [4]}, rollout_steps=4, minibatch_size=8, **own).build()
    print(trained.step()["loss"])
"""
    compiled = list(map(float, python(code).split()))
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    assert list(map(float, python(code).split())) == pytest.approx(compiled, rel=1e-3)
