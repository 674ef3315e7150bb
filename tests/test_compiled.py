"""`CompiledEnv`: it runs compiled as it does in Python, and says what is wrong with it."""

import gc
import math
import os
import re
import runpy
import sys
import weakref
from contextlib import closing
from pathlib import Path

import compiled_toys as toys
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import assert_same_state, needs, python, small
from scipy import stats

import corral
from corral import CorralError, InputError
from corral.control.config.env import EnvConfig
from corral.control.envs.compiled.batch import STATE_KEY, CompiledEnvs
from corral.control.envs.compiled.generator import Generator
from corral.control.envs.compiled.program import Program
from corral.control.envs.make import make_local_envs
from corral.core.errors import Diverged, describe
from corral.fused.envs import ENDED, REWARD, TERMINATED
from corral.runtime.storage.state import load_state

SLOW = pytest.mark.slow
SHOP = Path(__file__).parents[1] / "examples" / "stock_control.py"


def envs_of(env, count=3, seed=0, **keys):
    return closing(make_local_envs(EnvConfig(id=env, **keys), count, seed))


def play(envs, steps):
    rng, codec = np.random.default_rng(0), envs.action_codec
    return [
        (envs.observations, envs.masks, envs.step(codec.to_env(codec.uniform(rng, envs.masks))))
        for _ in range(steps)
    ]


def line_of(mark):
    lines = Path(toys.__file__).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# here: {mark}"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["Walk", "Dials", "Shop"])
def test_it_is_an_ordinary_gymnasium_env(name):
    env = (vars(toys) | runpy.run_path(str(SHOP)))[name]()
    check_env(env, skip_render_check=True)
    assert not np.array_equal(*([env.reset(seed=seed + k)[0] for k in range(9)] for seed in (0, 9)))


@pytest.mark.parametrize(
    ("env", "keys"),
    [
        (toys.Walk, {}),
        (toys.Walk, {"bootstrap_on_success": True, "kwargs": {"goal": 3.0}}),
        pytest.param(toys.Walk, {"action_masks": False}, marks=SLOW),
        pytest.param(toys.Slider, {}, marks=SLOW),
        pytest.param(toys.Dials, {}, marks=SLOW),
        (lambda: gym.wrappers.TimeLimit(toys.Walk(), 2), {}),
    ],
)
def test_one_seed_gives_the_same_episodes_compiled_and_in_python(env, keys):
    with envs_of(env, compiled=True, **keys) as compiled, envs_of(env, compiled=False, **keys) as plain:
        assert isinstance(compiled, CompiledEnvs) and not isinstance(plain, CompiledEnvs)
        found, expected = play(compiled, 100), play(plain, 100)
    assert_same_state(found, expected)
    assert sum(len(step.episodes) for *_, step in found) > 40


@pytest.mark.parametrize(
    "env", [toys.Walk, pytest.param(toys.Slider, marks=SLOW), pytest.param(toys.Dials, marks=SLOW)]
)
def test_the_table_steps_as_the_python_env_does(env):
    rng = np.random.default_rng(0)
    with envs_of(env) as envs, envs_of(env, compiled=False) as plain:
        table, codec = envs.table, envs.action_codec
        for _ in range(40):
            table.actions[:] = codec.uniform(rng, table.masks) * (
                1 if codec.sizes else 2
            )  # Beyond the bounds.
            step = plain.step(codec.to_env(table.actions))
            assert [table.step(index) for index in (2, 0, 1)] == [0, 0, 0]
            outcomes = np.column_stack([step.rewards, step.terminated, step.ended])
            assert_same_state(table.outcomes[:, [REWARD, TERMINATED, ENDED]], outcomes)
            assert_same_state([table.next_observations, table.next_masks], step[3:5])
            assert_same_state([envs.observations, envs.masks], [plain.observations, plain.masks])
            assert envs.episodes(np.flatnonzero(step.ended), table.outcomes[step.ended]) == step.episodes


@pytest.mark.parametrize(
    ("method", "arguments", "law"),
    [
        ("uniform", (-2, 5), stats.uniform(-2, 7)),
        ("normal", (1, 3), stats.norm(1, 3)),
        ("exponential", (2,), stats.expon(scale=2)),
        ("integers", (-2, 5), stats.randint(-2, 5)),
        ("poisson", (2.5,), stats.poisson(2.5)),
        ("poisson", (40,), stats.poisson(40)),
    ],
)
def test_the_generator_draws_from_the_right_law(method, arguments, law):
    draw = getattr(Generator(np.array([7], np.uint64)), method)
    draws, points = np.array([draw(*arguments) for _ in range(10_000)]), law.ppf(np.linspace(0.01, 0.99, 50))
    assert np.abs((draws[:, None] <= points).mean(axis=0) - law.cdf(points)).max() < 0.016


def test_restored_envs_go_on_exactly():
    with envs_of(toys.Walk) as envs, envs_of(toys.Walk, seed=5) as resumed:
        play(envs, 4)
        saved = envs.state_dict()
        expected = play(envs, 30)
        assert resumed.restore(saved)
        assert_same_state(play(resumed, 30), expected)
    for other in (envs_of(toys.Walk, 2), envs_of(toys.Walk, kwargs={"goal": 4.0})):
        with other as envs:
            before = envs.state_dict()
            assert not envs.restore(saved) and not envs.restore({})
            assert_same_state(envs.state_dict(), before)


def test_a_checkpoint_holds_the_envs():
    config = small(env=toys.Walk)
    corral.train(config, "run")
    with closing(config.build()) as ppo, envs_of(toys.Walk, 2) as envs:
        for _ in range(3):
            ppo.step()
        assert envs.restore(load_state(max(Path("run/checkpoints").glob("step-*")) / "training"))
        assert_same_state(envs.state_dict()[STATE_KEY], ppo.envs.state_dict()[STATE_KEY])


def test_the_table_keeps_alive_what_its_step_reads():
    with envs_of(toys.Walk) as envs:
        table, env = envs.table, weakref.ref(envs.first_env())
    del envs
    gc.collect()
    assert env() is not None and table.step(0) == 0


def test_parameters_can_change_while_the_envs_run():
    with envs_of(toys.Walk, 1) as envs:
        envs.first_env().prices = [1e6, 1e6, 1e6, 0.0]
        envs.program.read_attributes()
        assert play(envs, 1)[0][-1].rewards[0] < -1e5


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (1, IndexError, "out of range"),
        (2, ValueError, "closed for the day"),
        (3, FloatingPointError, "divide by zero"),
        (4, Diverged, "Env 1 returned -inf in its reward, 24 steps into an episode"),
        (5, CorralError, "Env 1 allows no action"),
    ],
)
def test_a_failure_in_compiled_code_is_reported_as_in_python(fault, kind, message):
    with envs_of(toys.Walk, kwargs={"fault": fault, "limit": 40, "goal": 50.0}) as envs:
        codes = [envs.table.step(1) for _ in range(26)]
        assert not any(codes[:24]) and min(codes[24:]) > 0
        with pytest.raises(kind, match=message) as raised:
            envs.raise_failure()
        assert envs.state_dict() == {}
    if not issubclass(kind, CorralError):
        assert describe(raised.value).endswith(f"compiled_toys.py, line {line_of(kind.__name__)})")


def test_an_action_of_nan_never_reaches_the_env():
    with envs_of(toys.Walk) as envs:
        envs.table.actions[0] = math.nan
        assert envs.table.step(0) > 0
        with pytest.raises(Diverged, match="NaN"):
            envs.raise_failure()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("CallsHelper", "numpy.pad"),
        ("Counts", "Keep what changes in `state`"),
        ("ReadsGlobalDict", "LEVELS is a dict"),
        ("Unseeded", "Draw from the `rng` argument"),
        pytest.param("WritesTable", "read-only", marks=SLOW),
        pytest.param("ReadsDict", "\nself.levels is a dict", marks=SLOW),
        pytest.param("Clips", "min(max(x, low), high)", marks=SLOW),
        pytest.param("OutOfBounds", "index 2 is out of bounds", marks=SLOW),
        pytest.param("Chooses", "rng has no choice", marks=SLOW),
    ],
)
def test_faulty_code_is_refused_with_its_line(name, reason, cli):
    outcome = cli("train", "ppo", f"env={toys.__file__}:{name}")
    assert outcome.status == 2 and reason in outcome.err
    assert f"compiled_toys.py, line {line_of(name)}" in outcome.err and len(outcome.err.splitlines()) < 8


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (toys.Sizeless, "Sizeless.state_size must be a whole number, at least 1"),
        (toys.ReturnsFive, "ReturnsFive.advance must return (reward, terminated)"),
        pytest.param(toys.ReturnsState, "ReturnsState.start must fill in `state` in place", marks=SLOW),
        pytest.param(toys.ObservesTooMuch, "returned 3 numbers, and observation_space has 2", marks=SLOW),
        pytest.param(toys.AllowsNothing, "Env 0 allows no action", marks=SLOW),
        pytest.param(toys.Overflows, "Compiled integers overflow at 64 bits", marks=SLOW),
    ],
)
def test_a_wrong_env_is_refused_at_the_start(env, message):
    with pytest.raises(CorralError, match=re.escape(message)):
        envs_of(env)


@SLOW
def test_a_state_that_never_changes_draws_a_warning(capsys):
    with envs_of(toys.Plain):
        assert "warning" not in capsys.readouterr().err
    with envs_of(toys.Rebinds):
        assert "write `state[:] = ...`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (toys.OwnStep, "it overrides step()"),
        (lambda: gym.wrappers.ClipReward(toys.Plain(), 0, 0.5), "it is wrapped in ClipReward"),
    ],
)
def test_what_compiling_would_leave_out_runs_as_python(env, reason):
    with envs_of(env) as envs:
        assert not isinstance(envs, CompiledEnvs) and reason in envs.advice
    with pytest.raises(InputError, match=re.escape(reason)):
        envs_of(env, compiled=True)


EDITED = """
import gymnasium, numpy as np, corral
import rules

BASE, TABLE = 1, np.array([10.0])

def make():
    enclosed = 100
    class Env(corral.CompiledEnv):
        observation_space, action_space = gymnasium.spaces.Box(0, 9, (1,)), gymnasium.spaces.Discrete(2)
        state_size, attribute = 1, 1_000
        def start(self, state, rng):
            state[0] = 0
        def advance(self, state, action, rng):
            return BASE + TABLE[0] + enclosed + self.attribute + rules.bonus() + 10_000, True
    return Env()
"""
RULES = "RATE = 100_000\ndef bonus(extra=1_000_000):\n    return RATE + extra + 10_000_000\n"
EDITS = [
    "BASE, TABLE = 1",
    "[1",
    "enclosed = 1",
    "attribute = 1, 1",
    ") + 1",
    "RATE = 1",
    "extra=1",
    "extra + 1",
]
PRINT_REWARD = """
import sys, numpy as np
from corral.control.config.env import EnvConfig
from corral.control.envs.make import make_local_envs
sys.stderr = sys.stdout
envs = make_local_envs(EnvConfig(id="edited.py:make", compiled=True), 1, 0)
print(int(envs.step(np.zeros(1, int)).rewards[0]))
"""


def write_env(edits):
    """Each edit turns one digit of the reward from 1 to 2, and keeps the file's size and time."""
    for name, text in {"edited.py": EDITED, "rules.py": RULES}.items():
        for edit in edits:
            text = text.replace(edit, f"{edit[:-1]}2")
        Path(name).write_text(text)
        os.utime(name, (0, 0))
    return int("2" * len(edits) or 0) // 2 + 11_111_111


def test_each_edit_changes_the_digest_that_names_the_cached_code(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    digests = []
    for count in [*range(len(EDITS) + 1), 0]:
        write_env(EDITS[:count])
        digests.append(Program([runpy.run_path("edited.py")["make"]()], obey_mask=True).digest)
        del sys.modules["rules"]
    is_new = [digest not in digests[:place] for place, digest in enumerate(digests)]
    assert is_new == [True, *("attribute" not in edit for edit in EDITS), False]


@SLOW
def test_an_edit_is_never_served_stale_and_no_edit_is_not_compiled_again():
    variables = os.environ | {"NUMBA_CACHE_DIR": "cache", "PYTHONDONTWRITEBYTECODE": "1"}
    compiles = []
    for count in [*range(len(EDITS) + 1), 0]:
        reward = write_env(EDITS[:count])
        output = python(PRINT_REWARD, env=variables)
        assert int(output.split()[-1]) == reward
        compiles.append("Compiling" in output)
    assert compiles == [True, *("attribute" not in edit for edit in EDITS), False]
    Path("edited.py").rename("renamed.py")
    output = python(PRINT_REWARD.replace("edited", "renamed"), env=variables)
    assert int(output.split()[-1]) == reward and "Compiling" not in output


@SLOW
@pytest.mark.parametrize(
    "env",
    [
        f"{toys.__file__}:Walk",
        f"{toys.__file__}:Slider",
        "Pendulum-v1",
        pytest.param("Hopper-v5", marks=needs("mujoco")),
    ],
)
def test_without_the_jit_the_same_steps_run_as_python(env):
    code = """
import sys
from corral.control.config.env import EnvConfig
from corral.control.envs.make import make_local_envs
table = make_local_envs(EnvConfig(id=sys.argv[1], compiled=True), 2, 0).table
table.actions[:] = 1
for _ in range(30):
    print(table.step(1), *table.outcomes[1], *table.observations[1])
"""
    compiled, plain = (python(code, env, env=os.environ | {"NUMBA_DISABLE_JIT": flag}) for flag in "01")
    np.testing.assert_allclose(np.loadtxt(plain.splitlines()), np.loadtxt(compiled.splitlines()), atol=1e-6)


@SLOW
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_workers_step_compiled_envs(algorithm):
    config = corral.load_config(algorithm, env=f"{SHOP}:Shop", workers=1, stop={"steps": 2_000})
    assert corral.train(config.replace(env={"compiled": True})).metrics()[-1]["episode_length"] == 91
