"""Whatever is done to a good file, its parser reads it or gives an InputError. FUZZ_EXAMPLES=N tries more."""

import json
import os
import shutil
import tarfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from stored import FIXTURES

import corral
from corral.data import records as tables
from corral.language.rewards import answers
from corral.migrate.rllib.importing import import_experiments
from corral.regress import suite
from corral.report import page

PIECES = [
    *(bytes([byte]) for byte in b"\"',;:[]{}()\n\r\t .-*&!#\\0\x00\xff"),
    *b"null true NaN 1e999 -1 99999999999999999999999 [] {} \xef\xbb\xbf \\ud800 \\boxed{ BCJNG".split(),
]
ROWS = [
    {
        "episode": e,
        "t": t,
        "obs": [t, 0.5],
        "action": "a",
        "reward": 1.5,
        "terminated": t == 1,
        "action_prob": 0.5,
    }
    for e in "ab"
    for t in (0, 1)
]
BATCH = {"type": "SampleBatch", "obs": [[1], [2]], "actions": [0, 1], "rewards": [1, 2], "dones": [0, 1]}


def read_logs(file):
    corral.assess(file, "uniform", estimators=["wpdis"])


def read_prompts(file):
    tables.read_records(str(file), None, "train", "prompt")


def read_experiments(file):
    shutil.rmtree("new", ignore_errors=True)
    import_experiments(file, Path("new"), {})
    suite.load("new/suite.yaml")


def read_result(file):
    page.write([file], Path("report.html"))


@cache
def stored(name):
    with tarfile.open(FIXTURES / "format-1.tar.xz") as archive:
        return archive.extractfile(f"./{name}").read().decode()


PARSERS = {
    "recipe.yaml": (corral.load_config, "extends: ppo-cartpole\nlr: {start: 1e-3}\nmodel.hidden: [8, 8]\n"),
    "suite.yaml": (
        lambda file: suite.load(str(file)),
        "cases:\n- {name: a, recipe: dqn-cartpole, seeds: [0], pass: {reward: 1}, variants: {x: , y: {}}}\n",
    ),
    "experiments.yaml": (
        read_experiments,
        "a:\n env: ALE/Pong-v5\n run: A3C\n stop: {timesteps_total: 9}\n config:\n"
        "  lr: {grid_search: [1, 2]}\n"
        "  model: {dim: 42, conv_filters: [[8, [3, 3], 2], [8, 3, 1]]}\n",
    ),
    "logs.csv": (
        read_logs,
        'episode,t,obs,action,reward,action_prob\na,0,"[1, 2]",x,1,0.5\na,1,"[3, 4]",y,2,1\n',
    ),
    "logs.jsonl": (read_logs, "\n".join(map(json.dumps, ROWS))),
    "batches.json": (read_logs, json.dumps(BATCH)),
    "prompts.csv": (read_prompts, 'Title\nprompt;answer;tags\n"a; b";1;"[\'x\']"\nc;2.5;[]\n'),
    "prompts.jsonl": (read_prompts, '{"prompt": [{"role": "user", "content": "a"}], "answer": 1}\n'),
    "answer.txt": (
        lambda file: answers.final_answer(file.read_bytes().decode(errors="replace")),
        "So $x = 1,000$. #### 4\n\\boxed{\\frac{1}{2}}",
    ),
    "ope.json": (read_result, None),
    "baseline.json": (read_result, None),
}


@pytest.mark.parametrize("name", PARSERS)
def test_a_damaged_file_is_read_or_refused(name):
    read, text = PARSERS[name]
    clean, file = (text or stored(name)).encode(), Path(name)
    edits = st.tuples(st.integers(0, len(clean)), st.integers(0, 4), st.sampled_from([b"", *PIECES]))
    examples = int(os.environ.get("FUZZ_EXAMPLES", 100))

    @settings(max_examples=examples, suppress_health_check=list(HealthCheck), report_multiple_bugs=True)
    @given(st.lists(edits, min_size=1, max_size=3))
    def damage(changes):
        content = bytearray(clean)
        for place, length, piece in changes:
            content[place : place + length] = piece
        file.write_bytes(content)
        with suppress(corral.InputError):
            read(file)

    file.write_bytes(clean)
    read(file)
    damage()
