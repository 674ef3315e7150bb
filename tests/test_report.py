import json
import os
import re
import shutil
import subprocess
import tarfile
import tracemalloc
from html import unescape
from pathlib import Path

import numpy as np
import pytest
from helpers import small, small_replay, toy

import corral
from corral.core.log import rounded
from corral.report import curves, metrics, sections

NASTY = "<script>document.title='run'</script><img src=x> $a^$ &amp;"
PROBE = """<iframe src="report.html" width=1200 height=800 onload="
const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
document.body.textContent = JSON.stringify({
  title: page.title,
  headings: all('h2').map(own => own.textContent),
  cells: all('td').map(own => own.textContent),
  labels: all('svg text').map(own => own.textContent),
  sizes: all('svg').map(own => own.getBoundingClientRect().height),
  foreign: all('script, img, link, iframe, image').length,
  fetched: this.contentWindow.performance.getEntriesByType('resource').length,
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
})"></iframe>"""


class Extra(corral.Callback):
    def __init__(self, values):
        self.values = values

    def on_step(self, row):
        row |= self.values


def rendered():
    """What headless Chromium makes of report.html."""
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not chromium and not os.environ.get("CORRAL_TEST_ALL"):
        pytest.skip("needs Chromium on the PATH")
    Path("probe.html").write_text(PROBE)
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = [
        "--headless",
        "--no-first-run",
        "--allow-file-access-from-files",
        *(f"--disable-{n}" for n in quiet),
    ]
    flags += [f"--user-data-dir={Path('profile').resolve()}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [chromium, *flags, "--dump-dom", Path("probe.html").resolve().as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))


def test_chromium_shows_runs_and_results_offline_with_users_text_as_text(cli):
    from corral.regress.tiny import setup

    for seed in (0, 1):
        corral.train(
            small(name=NASTY, seed=seed, target_kl=0.02, eval={"episodes": 1}),
            f"control/seed-{seed}",
            callbacks=[Extra({"<img src=x> $a^$": seed})],
        )
    corral.train(small(name="other", gamma=0.5, env={"kwargs": {"max_episode_steps": 5}}), "other")
    Path("prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": f"{NASTY} {n}a"}) + "\n" for n in range(4))
    )
    language = setup(Path.cwd()) | {"data": "prompts.jsonl", "eval": {"episodes": 0}, "stop": {"steps": 2}}
    corral.train(corral.load_config("grpo", **language, prompts_per_step=2), "language")
    rows = "".join(f"{n % 2},{n % 2},0.5,{0.9 if n % 2 else 0.1}\n" for n in range(200))
    Path("log.csv").write_text(f"action,reward,action_prob,<b>new</b>\n{rows}")
    Path("ope.json").write_text(cli("ope", "log.csv", "--target-column", "<b>new</b>", "--json").out)
    trial = {
        "seed": 0,
        "score": 1,
        "steps": 2,
        "seconds": 1,
        "speed": 2,
        "calibrated_speed": 1,
        "peak_mb": 1,
        "yardstick": "",
    }
    check = {
        "name": "speed",
        "verdict": "regressed",
        "change": -0.3,
        "low": -0.4,
        "high": -0.2,
        "detail": "slow",
    }
    case = {
        "name": NASTY,
        "definition": {},
        "trials": [trial | {"curve": [[1, 1, 0], [2, 2, 1]]}],
        "checks": [check],
    }
    suite = {
        "suite": "mine",
        "time": "",
        "machine": "",
        "identity": "",
        "smoke": False,
        "verdict": "regressed",
    }
    Path("suite.json").write_text(json.dumps({"kind": "regress", "format": 1, "cases": [case], **suite}))

    assert (
        cli("report", "control", "other", "language", "ope.json", "suite.json", "--out", "report.html").status
        == 0
    )
    page = rendered()
    assert (page["title"], page["foreign"], page["fetched"], page["overflow"]) == ("Corral report", 0, 0, 0)
    expected = [
        "Runs",
        "Learning: Pendulum-v1",
        "Where the time went",
        "KL and early stops",
        "Config differences",
    ]
    expected += ["Completions: grpo-tiny", "Target: <b>new</b> better", "Suite: mine regressed", NASTY]
    assert set(expected) <= set(page["headings"]) and min(page["sizes"]) > 80
    assert {NASTY, "0, 1", "gamma", "0.5", "0.9"} <= set(page["cells"])
    assert any(cell.startswith(f"{NASTY} ") for cell in page["cells"])
    assert {"steps", "seconds", "episode_return", "eval_return", "kl", "wis"} <= set(page["labels"])
    assert {"<img src=x> $a^$", "entropy", "value_loss"} <= set(page["labels"])


def test_runs_are_pooled_only_when_name_config_and_code_agree():
    Path("own.py").write_text("import gymnasium as gym\nmake = lambda: gym.make('Pendulum-v1')\n")
    config = small(name="a", env="own.py:make")
    changes = [{}, {"seed": 1}, {"name": "b"}, {"gamma": 0.5}]
    paths = [corral.train(config.replace(**change)).path for change in changes]
    Path("own.py").write_text(Path("own.py").read_text() + "edited = True\n")
    groups, _ = curves.pool([*paths, corral.train(config.replace(seed=2)).path])
    assert [group.seeds for group in groups] == [[0, 1], [0], [0], [2]]
    assert len({group.label for group in groups}) == 4


def test_a_band_covers_only_what_every_run_reached():
    lines = [
        [(0, None), (10, 0), (20, 10), (30, 20)],
        [(10, 4), (30, 4), (90, 4)],
        [(5, 9), (25, 1), (40, 1)],
    ]
    group = curves.Group("a", runs=[curves.Columns({"steps": x, "y": y} for x, y in line) for line in lines])
    np.testing.assert_allclose(group.band("steps", "y"), [[10, 20, 30], [4, 4, 4], [0, 3, 1], [7, 10, 20]])


def test_a_report_imports_nothing_that_a_run_names(cli):
    run = corral.train(small(env=toy("pendulum")))
    Path("trap.py").write_text("open('sprung', 'w')")
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("algorithm: ppo", "algorithm: trap.py:Algorithm"))
    assert cli("report", run.path, "--out", "report.html").status == 0
    assert "trap.py:Algorithm" in Path("report.html").read_text() and not Path("sprung").exists()


@pytest.mark.parametrize(
    ("content", "out", "message"),
    [
        ("[]", "new.html", "is no result"),
        ("a,b", "new.html", "not the JSON"),
        ('{"kind": "ope", "format": 2}', "new.html", "later Corral"),
        ('{"kind": "ope", "format": 1}', "new.html", "damaged"),
        ('{"kind": "regress", "format": 1}', "new.html", "damaged at suite"),
        ("{}", "new.txt", "ends in .html"),
        ("{}", "mine.html", "no earlier report"),
    ],
)
def test_bad_input_is_named_and_no_file_is_lost(cli, content, out, message):
    Path("result.json").write_text(content)
    Path("mine.html").write_text("mine")
    status, _, err = cli("report", "result.json", "--out", out)
    assert status == 2 and message in err and Path("mine.html").read_text() == "mine"


def test_a_difference_within_one_algorithm_is_shown_beside_another():
    configs = [
        {"algorithm": "ppo", "clip": 0.2, "lr": 0.1, "gamma": 0.9},
        {
            "algorithm": "ppo",
            "clip": 0.2,
            "lr": 0.1,
            "gamma": 0.9,
            "env.kwargs.g": 5,
            "eval.logs.columns.a": "b",
        },
        {"algorithm": "dqn", "tau": 1, "lr.start": 0.1, "gamma": 0.9},
    ]
    groups = [curves.Group(str(n), config, runs=[curves.Columns([])]) for n, config in enumerate(configs)]
    (panel,) = (panel for panel in sections.of_runs(groups, []) if panel.title == "Config differences")
    assert {row[0] for row in panel.table[1:]} == {
        "algorithm",
        "lr",
        "lr.start",
        "env.kwargs.g",
        "eval.logs.columns.a",
    }


def test_a_copied_run_is_named_and_counted_once(cli):
    for seed in (0, 1):
        corral.train(small(seed=seed), f"runs/seed-{seed}")
    shutil.copytree("runs/seed-0", "runs/seed-0 copy")
    backup = Path(shutil.copytree("runs/seed-1", "runs/backup"), "metrics.jsonl")
    backup.write_text(backup.read_text().splitlines(keepends=True)[0])
    status, _, errors = cli("report", "runs", "--out", "report.html")
    assert status == 0 and "<td>0, 1</td>" in Path("report.html").read_text()
    assert "seed-0 copy is a copy of runs/seed-0," in errors and "backup is a copy of runs/seed-1," in errors


def test_a_long_runs_metrics_take_less_memory_than_their_file():
    run = corral.train(small())
    row, file = run.metrics()[-1], run.path / "metrics.jsonl"
    file.write_text("".join(json.dumps(row | {"steps": steps}) + "\n" for steps in range(10_000)))
    tracemalloc.start()
    (group,), _ = curves.pool([run.path])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert group.finals("steps") == [9_999] and peak < 1.3 * file.stat().st_size


def test_the_best_checkpoint_is_shown_beside_the_last_score():
    short = {"kwargs": {"max_episode_steps": 5}}
    run = corral.train(small(env=short, lr=0.1, eval={"episodes": 1, "every_steps": 32}, stop={"steps": 192}))

    def cells():
        (group,), _ = curves.pool([run.path])
        group.runs = [
            curves.Columns({key: row[key] for key in ("steps", "eval_return")} for row in run.metrics())
        ]
        summary = sections.of_runs([group], [])[0]
        assert "optimistic" in summary.text[1]
        return summary.table[1][-3:]

    scores = [(row["eval_return"], row["steps"]) for row in run.metrics()]
    (best, steps), (last, _) = max(scores), scores[-1]
    assert best > last and cells() == ["return", rounded(last), f"{rounded(best)}\nat step {steps}"]
    # Longer episodes cost more, and the earlier best is no longer the one that loads.
    corral.resume(run, env={"kwargs": {"max_episode_steps": 50}}, stop={"steps": 224})
    last = run.metrics()[-1]["eval_return"]
    assert last < best and cells() == ["return", rounded(last), f"{rounded(last)}\nat step 224"]


def chart_titles(*runs):
    """By section, what would be drawn, and of which groups."""
    topics = metrics._topics("task", dict(enumerate(curves.pool(list(map(Path, runs)))[0])))
    return {
        topic.title: [(chart.title, *chart.members) for chart in topic.charts]
        for topic in topics
        if topic.charts
    }


def test_every_algorithms_losses_get_charts_of_their_own():
    with tarfile.open(Path(__file__).with_name("fixtures") / "format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    names = ["a3c", "dqn", "grpo", "lm_ppo", "maddpg", "ppo", "sac"]
    shown = chart_titles(*names)
    for index, name in enumerate(names):
        logged = {
            key for row in corral.Run(name).metrics() for key in row if re.search("loss$|^entropy$", key)
        }
        assert logged and {(key, index) for key in logged} <= set(shown[f"Losses: {name} on task"])
    assert all(re.match("(eval_)?(reward_|pass@)", title) for title, *_ in shown["Your own metrics: task"])


def test_success_agents_and_info_are_charted_and_a_sum_is_kept_from_a_last_value():
    config = small(env=toy("Bandit"), eval={"episodes": 1}, stop={"steps": 32})
    runs = [
        corral.train(config.replace(log={"info": [{"key": "is_success", "reduce": reduction}]}))
        for reduction in ("sum", "last")
    ]
    shown = chart_titles(*runs)
    assert [title for title, *_ in shown["Success: task"]] == [
        "episode_success",
        "eval_success_at_end",
        "eval_success_once",
    ]
    assert shown["Your own metrics: task"] == [
        ("info_is_success (sum)", 0),
        ("eval_is_success (sum)", 0),
        ("info_is_success (last)", 1),
        ("eval_is_success (last)", 1),
    ]
    team = corral.train(small_replay("maddpg", eval={"episodes": 1}, stop={"steps": 32}))
    agents = ["host", "guest_0", "guest_1", "cook"]
    expected = [(f"{kind}_return_{agent}", 0) for agent in agents for kind in ("episode", "eval")]
    assert chart_titles(team)["Agents: task"] == expected
    game = chart_titles(corral.train(small(env="tictactoe_v3", self_play=True, eval={"episodes": 2})))
    wins = ["eval_win_as_player_1", "eval_win_as_player_2"]
    assert [title for title, _ in game["Games: task"]] == ["eval_win", "eval_draw", "eval_loss", *wins]
    assert "Your own metrics: task" not in game


def test_of_very_many_keys_some_are_drawn_and_the_rest_are_named():
    values = {"note": "text", "huge\n\ud800": 1.7e308, **{f"key{number}": number for number in range(999)}}
    (group,), _ = curves.pool([corral.train(small(), callbacks=[Extra(values)]).path])
    ((own, _),) = metrics.of_tasks([("task", {0: group})])
    assert len(own.charts) == 12 and ">key10<" in own.charts[-1]
    assert "short: key11, key12," in own.text[0] and "key30 and 968 more" in own.text[0]
    assert own.text[0].endswith("not drawn: note.")
