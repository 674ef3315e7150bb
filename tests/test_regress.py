import json
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest
from helpers import CORRAL, SMALL, survivors, wait_until
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from corral.core import registry
from corral.core.recipes import recipe_layers
from corral.functional.intervals import ratio_interval
from corral.regress import judging, runner, suite
from corral.regress.results import Trial
from corral.regress.trial import Meter, Timing

HAZARDS = """
import os, pathlib, time
import gymnasium as gym

def crashes():
    os.abort()

def hangs():
    pathlib.Path("pid").write_text(str(os.getpid()))
    time.sleep(600)

def hangs_once():
    return gym.make("Pendulum-v1") if pathlib.Path("pid").exists() else hangs()

kept = []

def leaks():
    kept.append(b"" if kept else b"x" * 300_000_000)
    return gym.make("Pendulum-v1")
"""


def write_suite(*cases, name="suite.yaml"):
    Path("hazards.py").write_text(HAZARDS)
    base = {"recipe": "ppo", "seeds": [0], "episodes": 2}
    filled = [{**base, **case, "overrides": SMALL | case.get("overrides", {})} for case in cases]
    Path(name).write_text(json.dumps({"cases": filled}))
    return name


def trials(*, scores=(), speeds=(), peaks=(), calibration=100.0, yardstick="same"):
    rows = [{"score": v} for v in scores] + [{"speed": v} for v in speeds] + [{"peak_mb": v} for v in peaks]
    blank = {"score": None, "speed": None, "peak_mb": None, "steps": 1, "seconds": 1, "curve": []}
    return [
        Trial(
            seed=seed, calibrated_speed=row.get("speed", 0) / calibration, yardstick=yardstick, **blank | row
        )
        for seed, row in enumerate(rows)
    ]


figures = st.lists(st.integers(100, 10_000), min_size=2, max_size=8, unique=True)


@given(figures, figures)
def test_the_interval_is_welchs_on_the_logarithms(now, before):
    expected = stats.ttest_ind(np.log(now), np.log(before), equal_var=False).confidence_interval(0.95)
    middle, low, high = ratio_interval(now, before)
    assert middle == pytest.approx(stats.gmean(now) / stats.gmean(before) - 1, abs=1e-9)
    assert (low, high) == pytest.approx(np.expm1(expected), rel=1e-6)


@pytest.mark.parametrize(
    ("scores", "bar", "before", "verdict"),
    [
        ([500, 10, 20], 475, None, "regressed"),  # The best attempt does not save it.
        ([500, 480, 20], 475, None, "fine"),  # Nor does one bad seed sink it.
        ([1, 2, 3], None, None, "unchecked"),
        ([-108, -109, -107], None, [-100, -101, -99], "fine"),
        ([-150, -160, -140], None, [-100, -101, -99], "regressed"),
        ([-150, -160, -100], None, [-100, -101, -99], "inconclusive"),
        ([25, 25, 25], None, [500, 500, 20], "inconclusive"),
        ([9, 9, 9, 9, 500], None, [500] * 5, "regressed"),
        ([210, 210, 210], 200, [500, 500, 500], "regressed"),
        ([-150], None, [-100], "inconclusive"),
        ([1, 2, 3], None, [], "inconclusive"),
    ],
)
def test_learning_is_judged_by_the_median_over_seeds(scores, bar, before, verdict):
    earlier = None if before is None else trials(scores=before)
    check = judging.learning(trials(scores=scores), bar, earlier, 0.1)
    assert (check.verdict, check.value) == (verdict, np.median(scores))


@pytest.mark.parametrize(
    ("speeds", "machine", "verdict"),
    [
        ([99, 100, 101], {}, "fine"),
        ([199, 200, 201], {}, "fine"),
        ([69, 70, 71], {}, "regressed"),
        ([69, 70, 71], {"calibration": 70.0}, "fine"),
        ([69, 70, 71], {"calibration": 70.0, "yardstick": "another NumPy"}, "regressed"),
        ([50, 80, 120], {}, "inconclusive"),
        ([50], {}, "inconclusive"),
    ],
)
def test_speed_is_judged_beside_the_calibration(speeds, machine, verdict):
    assert (
        judging.speed(trials(speeds=speeds, **machine), trials(speeds=[99, 100, 101]), 0.15).verdict
        == verdict
    )


@pytest.mark.parametrize(("peak", "verdict"), [(300, "fine"), (420, "fine"), (460, "regressed")])
def test_memory_may_only_grow_within_its_tolerance(peak, verdict):
    assert judging.memory(trials(peaks=[peak, peak + 1]), trials(peaks=[400, 401]), 0.1).verdict == verdict


def test_a_slow_spell_does_not_move_the_calibrated_speed():
    meter = Meter(None, True)
    timed = [(100, 1.0, 10, 0.2)] * 4 + [(100, 2.0, 10, 0.4)] * 3 + [(100, 9.0, 10, 0.2), (100, 1.0, 1, 5.0)]
    meter.timed = [Timing(*batch) for batch in timed]
    assert meter.calibrated_speed() == pytest.approx(100 * 0.02) and meter.speed() == 900 / 20


def test_variants_take_turns():
    case = suite.Case(name="a", recipe="ppo", seeds=[0, 1], variants={"off": None, "on": None})
    assert runner._jobs(case, False, True) == [("off", (0,)), ("on", (0,)), ("on", (1,)), ("off", (1,))]


def test_each_case_passes_or_fails_alone(cli):
    write_suite(
        {"name": "crash <&>", "overrides": {"env.id": "hazards.py:crashes"}},
        {"name": "low", "pass": {"reward": 0, "within_steps": 100}},
        {"name": "hang", "overrides": {"env.id": "hazards.py:hangs"}, "timeout_seconds": 1},
        {
            "name": "good",
            "seeds": [0, 1],
            "overrides": {"stop": {"steps": 999}},
            "pass": {"reward": -5000, "within_steps": 70},
        },
    )
    status, out, err = cli("regress", "suite.yaml", "--json", "--junit", "junit.xml")
    crash, low, hang, good = json.loads(out)["cases"]
    assert status == 1 and "low regressed" in err
    assert [own["verdict"] for own in (crash, low, hang, good)] == ["failed", "regressed", "failed", "fine"]
    assert "signal 6" in crash["error"] and "timeout_seconds" in hang["error"]
    assert [(own["seed"], own["steps"]) for own in good["trials"]] == [(0, 64), (1, 64)]
    junit = ElementTree.parse("junit.xml").getroot()
    assert [junit.get(key) for key in ("tests", "errors", "failures")] == ["4", "2", "1"]
    assert [(case.get("name"), case[0].tag) for case in junit][:2] == [
        ("crash <&>", "error"),
        ("low", "failure"),
    ]


@pytest.mark.slow
def test_a_leak_is_caught_against_a_baseline(cli):
    case = {"name": "case", "seeds": [0, 1], "episodes": 0}
    assert cli("regress", write_suite(case), "--out", "base.json").status == 0
    write_suite(case | {"overrides": {"env.id": "hazards.py:leaks"}})
    status, out, _ = cli("regress", "suite.yaml", "--baseline", "base.json", "--out", "now.json")
    memory = json.loads(Path("now.json").read_text())["cases"][0]["checks"][-1]
    assert status == 1 and memory["verdict"] == "regressed" and "differs in: overrides" in out
    assert memory["value"] - memory["reference"] == pytest.approx(300, abs=30)


@pytest.mark.slow
def test_one_trial_a_variant_is_inconclusive_which_fails_only_when_strict(cli):
    variants = {"1.5x": {"overrides": {"rollout_steps": 24}}, "other": {"python": sys.executable}}
    write_suite({"name": "case", "episodes": 0, "overrides": {"stop": {"steps": 120}}, "variants": variants})
    status, _, err = cli("regress", "suite.yaml", "--strict", "--out", "out.json")
    result = runner.results.read(Path("out.json"))
    assert status == 1 and "case inconclusive" in err and not result.failures(strict=False)
    assert [(own.variant, own.steps) for own in result.cases[0].trials] == [("1.5x", 144), ("other", 128)]


@pytest.mark.slow
def test_an_interrupted_suite_goes_on_and_leaves_no_process(cli):
    write_suite({"name": "first"}, {"name": "second", "overrides": {"env.id": "hazards.py:hangs_once"}})
    process = subprocess.Popen([*CORRAL, "regress", "suite.yaml", "--smoke"])
    trial = psutil.Process(int(wait_until(lambda: Path("pid").exists() and Path("pid").read_text())))
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 143 and not survivors([trial])
    first = json.loads(Path("runs/suite.partial").read_text())["cases"][0]
    status, out, _ = cli("regress", "suite.yaml", "--smoke", "--json")
    cases = json.loads(out)["cases"]
    assert status == 0 and cases[0] == first and [own["trials"][0]["steps"] for own in cases] == [32, 32]
    assert not Path("runs/suite.partial").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- name: a", "key: value"),
        ("cases: []", "a list in which"),
        ("format: 2\ncases: []", "later Corral"),
        ("cases: [{name: a}]", "recipe is required"),
        ("cases: [{name: a, recipe: ppo-cartpol}]", "Did you mean 'ppo-cartpole'"),
        ("cases: [{name: a, recipe: ppo-cartpole, pass: {rewards: 1}}]", "Did you mean 'reward'"),
        ("cases: [{name: a, recipe: ppo-cartpole, overrides: {gama: 1}}]", "Did you mean 'gamma'"),
        ("cases: [{name: a, recipe: ppo-cartpole, overrides: {seed: 1}}]", "cannot set seed"),
        ("cases: [{name: a, recipe: ppo-cartpole, seeds: [1, 1]}]", "seed twice"),
        ("cases: [{name: a, recipe: ppo-cartpole, variants: {x: }}]", "exactly two"),
        ("cases: [{name: a, recipe: ppo-cartpole, variants: {x: , y: {python: nil}}}]", "no Python at nil"),
        ("cases: [&a {name: a, recipe: ppo-cartpole}, *a]", "two cases named 'a'"),
    ],
)
def test_a_bad_suite_is_refused_before_anything_trains(cli, text, message):
    Path("suite.yaml").write_text(text)
    status, _, err = cli("regress", "suite.yaml")
    assert status == 2 and message in err and not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--case", "dq"], "Did you mean 'dqn'"),
        (["--baseline", "absent.json"], "Cannot read"),
        (["--baseline", "notes.txt"], "not the JSON"),
        (["--baseline", "later.json"], "later Corral"),
        (["--baseline", "later.json", "--smoke"], "cannot go with"),
        (["--out", "notes.txt"], "replaces only an earlier result"),
        (["--junit", "notes.txt"], "ends in .xml"),
    ],
)
def test_bad_flags_are_refused_and_no_file_is_lost(cli, flags, message):
    Path("notes.txt").write_text("mine")
    Path("later.json").write_text('{"kind": "regress", "format": 2}')
    status, _, err = cli("regress", "quick", *flags)
    assert status == 2 and message in err and Path("notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["quick", "perf", "full"])
def test_each_built_in_suite_covers_every_algorithm(name):
    layers = [layer for case in suite.load(name) for layer in recipe_layers(case.recipe, Path())]
    assert {layer.get("algorithm") for layer in layers} - {None} == set(registry.ALGORITHMS)
