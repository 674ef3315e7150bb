"""Every call that imports a run's code says so first, and can refuse instead."""

import shutil
from pathlib import Path

import pytest
from helpers import small

import corral
from corral import InputError

TRAP = """
import gymnasium, torch
from corral import PPO as Algorithm

open("sprung", "w").close()
make = lambda: gymnasium.make("Pendulum-v1")
"""
NAMED = {
    "algorithm": ("algorithm: ppo", "algorithm: {}:Algorithm"),
    "factory": ("id: Pendulum-v1", "id: {}:make"),
    "registering module": ("id: Pendulum-v1", "id: {}:Pendulum-v1"),
    "module that is already imported": ("id: Pendulum-v1", "id: corral.core.recipes:os.getcwd"),
    "network": ("network: null", "network: {}:torch.nn.Linear"),
}
VERBS = [
    "resume run stop.steps=128",
    "eval run --episodes 1",
    "record run --episodes 1 --out logs.parquet",
    "train run/config.yaml",
]


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    return corral.train(small(model={"hidden": [64, 64]}), tmp_path_factory.mktemp("trust") / "run").path


@pytest.fixture
def trapped(plain_run):
    def edit(kind):
        Path("trap.py").write_text(TRAP)
        config = Path(shutil.copytree(plain_run, "run"), "config.yaml")
        old, new = NAMED[kind]
        config.write_text(config.read_text().replace(old, new.format(Path("trap.py").absolute())))

    return edit


@pytest.mark.parametrize("kind", NAMED)
def test_without_trust_nothing_that_a_run_names_is_imported(trapped, kind, cli):
    trapped(kind)
    for verb in VERBS:
        status, _, errors = cli(*verb.split(), "--no-trust-code")
        assert status == 2 and "names code" in errors
    for call in (
        lambda: corral.Run("run", trust_code=False).config,
        lambda: corral.resume("run", trust_code=False),
        lambda: corral.evaluate(corral.Run("run", trust_code=False)),
        lambda: corral.record("run", "logs.parquet", episodes=1, trust_code=False),
        lambda: corral.load_config("run/config.yaml", trust_code=False),
    ):
        with pytest.raises(InputError, match="names code"):
            call()
    corral.train(small(model={"hidden": [64, 64]}, init_from="run"))
    assert not Path("sprung").exists()


@pytest.mark.parametrize("verb", VERBS)
def test_by_default_the_import_is_announced_first(trapped, verb, cli):
    trapped("factory")
    status, _, errors = cli(*verb.split())
    assert status == 0 and Path("sprung").exists()
    assert errors.startswith("Importing the code that run") and "trap.py:make" in errors.splitlines()[0]


def test_the_callers_own_code_needs_no_trust(trapped, cli):
    trapped("factory")
    assert cli("eval", "run", "env=Pendulum-v1", "--episodes", 1, "--no-trust-code").status == 0
    assert not Path("sprung").exists()
    assert cli("eval", "run", "env=trap.py:make", "--episodes", 1, "--no-trust-code").status == 0
    assert corral.load_config("grpo-arithmetic", trust_code=False).algorithm == "grpo"


def test_export_refuses_a_network_without_trust(cli):
    corral.train(small(model={"hidden": [64, 64], "network": "torch.nn:Linear"}), "run")
    status, _, errors = cli("export", "run", "--out", "policy.onnx", "--no-trust-code")
    assert status == 2 and "runs that code" in errors
    corral.load_policy("run", trust_code=True)
    with pytest.raises(InputError, match="runs that code"):
        corral.load_policy(corral.Run("run", trust_code=False), trust_code=True)
