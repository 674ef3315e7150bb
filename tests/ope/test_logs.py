import base64
import json
import os
import pickle
from pathlib import Path

import lz4.frame
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral import InputError
from corral.data.logs import read_logs, rllib

DATA = Path(__file__).parents[3] / "shared/data"
CLEAN = """episode,t,obs,action,reward,terminated,action_prob
a,0,"[0.5, 1]",left,1.5,false,0.25
a,1,"[1.5, 2]",right,-2,true,0.5
b,0,"[2.5, 3]",left,4,true,0.75
"""
ROWS = [
    {
        "episode": e,
        "t": t,
        "obs": [x + 0.5, x + 1.0],
        "action": a,
        "reward": r,
        "terminated": end,
        "action_prob": p,
    }
    for x, (e, t, a, r, end, p) in enumerate(
        [
            ("a", 0, "left", 1.5, False, 0.25),
            ("a", 1, "right", -2.0, True, 0.5),
            ("b", 0, "left", 4.0, True, 0.75),
        ]
    )
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def read(content, name="logs.csv", **columns):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_logs(name, columns)


def assert_clean(logs):
    assert logs.episodes.lengths.tolist() == [2, 1] and logs.episodes.is_ended.all()
    assert logs.rewards.tolist() == [1.5, -2, 4] and np.exp(logs.log_probs) == pytest.approx(
        [0.25, 0.5, 0.75]
    )
    assert logs.states.values[:3].tolist() == [[0.5, 1], [1.5, 2], [2.5, 3]]
    assert logs.actions[:, 0].tolist() == ["left", "right", "left"]


def packed(value, protocol=5):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol))).decode()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "Rewards, by step\n\n" + CLEAN.replace("b,0", ",,,\n\nb,0") + "\n,,,,,,\n",
        CLEAN.replace("action_prob", "Action Prob ").replace("reward", "REWARD").replace("true", "TRUE"),
        CLEAN.replace(", ", " ").replace(",", ";").replace(";0.", ";0,").replace(";1.", ";1,"),
        CLEAN.replace(", ", " ").replace(",", "\t").replace("\n", "\t\n"),
        CLEAN.replace("obs", "obs_0,obs_1")
        .replace('"[', "")
        .replace(']"', "")
        .replace("false", "0")
        .replace("true", "1.0"),
        CLEAN.replace("a,0", "a,2024-01-01T09:00:00")
        .replace("a,1", "a,2024-01-01T10:00:00")
        .replace("b,0", "b,2024-01-01T09:30:00"),
        CLEAN.replace("episode,t", "user,step"),
    ],
)
def test_csv_as_people_save_it(content):
    assert_clean(read(content))


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
        LINES.replace('"t"', '"note": NaN, "t"'),
        json.dumps(ROWS, indent=2),
        "".join(json.dumps({**row, "obs": dict(zip("xy", row["obs"], strict=True))}) + "\n" for row in ROWS),
        "".join(json.dumps({**row, "obs": packed(np.float32(row["obs"]))}) + "\n" for row in ROWS),
    ],
)
def test_json_as_people_save_it(content):
    assert_clean(read(content, "logs.jsonl"))


def test_an_episode_may_span_files_of_any_kind_and_files_may_reuse_names():
    Path("logs/old").mkdir(parents=True)
    pl.DataFrame(ROWS[1:2]).write_parquet("logs/1.parquet")
    pl.DataFrame(ROWS[:1]).write_ndjson("logs/old/2.jsonl")
    Path("logs/3.CSV").write_text("".join(CLEAN.splitlines(keepends=True)[::3]))
    for source in ("logs", "logs/**/*.*", ["logs/old", "logs/1.parquet", "logs/3.CSV"]):
        assert_clean(read_logs(source, {}))
    Path("a.csv").write_text(CLEAN), Path("b.csv").write_text(CLEAN.replace("-2", "-3"))
    assert read_logs("*.csv", {}).episodes.lengths.tolist() == [2, 1, 2, 1]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6), st.randoms(use_true_random=False), st.booleans())
def test_rows_may_be_interleaved_or_with_t_in_any_order(lengths, random, has_t):
    names = [name for name, length in enumerate(lengths) for _ in range(length)]
    random.shuffle(names)
    rows = [
        {"episode": name, "t": (t := names[:at].count(name)), "reward": 10 * name + t}
        for at, name in enumerate(names)
    ]
    frame = pl.DataFrame(random.sample(rows, len(rows))) if has_t else pl.DataFrame(rows).drop("t")
    logs = read_logs(frame, {})
    assert logs.episodes.lengths.tolist() == lengths and logs.rewards.tolist() == sorted(frame["reward"])
    assert logs.episodes.has_start.all()


def test_what_makes_an_episode():
    def episodes(**columns):
        found = read_logs({"reward": [0] * 4, **columns}, {}).episodes
        return list(
            zip(found.lengths.tolist(), found.is_ended.tolist(), found.has_start.tolist(), strict=True)
        )

    assert episodes() == [(1, True, True)] * 4
    assert episodes(terminated=[0, 1, 0, 0]) == [(2, True, True), (2, False, True)]
    assert episodes(terminated=[0, 0, 0, 1], truncated=[1, 0, 0, 0]) == [(1, False, True), (3, True, True)]
    assert episodes(episode=[1, 1, 2, 2], t=[0, 1, 1, 2]) == [(2, True, True), (2, True, False)]
    broken = read_logs({"reward": [0, 0], "episode": [1, 1], "obs": [0, 1], "next_obs": [2, 3]}, {})
    assert (
        broken.states.values[broken.next_states, 0].tolist() == [2, 3]
        and "out of order" in broken.warnings[0]
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.75", "0", "row 4, column 'action_prob': 0 cannot be"),
        ("0.75", "1.5", "row 4, column 'action_prob': a probability of 1.5 is above 1"),
        ("0.75", "-0.5", "row 4, column 'action_prob': -0.5 is below 0"),
        ("0.75", "75%", "row 4, column 'action_prob': 75% is not a finite number"),
        ("-2", "NaN", "row 3, column 'reward': NaN is not a finite number"),
        ("-2", "", "row 3, column 'reward': the cell is empty"),
        ("-2", '"1,250"', "row 3, column 'reward': 1,250 may be a decimal or thousands"),
        ("-2", "1e200", "row 3, column 'reward': 1e200 is past the limit"),
        ("-2", "-2,5", "row 3: there are more cells"),
        ("1.5, 2", "1.5", r"row 3, column 'obs': \[1.5\] is ragged"),
        ("1.5, 2", "1.5, nan", "row 3, column 'obs': .* not a finite number"),
        ("right", "nan", "row 3, column 'action': nan is not"),
        ("false", "falsch", "row 2, column 'terminated': falsch is not true, false"),
        ("false", "true", "row 3, column 'episode': it has already ended"),
        ("a,1", "a,0", "row 3, column 't': its episode has this step twice"),
        ("reward", "rewad", "logs.csv has no column 'reward'.* Did you mean 'rewad'"),
        ("terminated", "reward", "two columns named 'reward'"),
        ("action,", "act,", "--column action=NAME"),
        ("right", "r\udce9ght", "not UTF-8"),
        (CLEAN[CLEAN.index("a,0") :], "", "has no rows"),
    ],
)
def test_bad_input_names_its_place(cli, old, new, message):
    Path("logs.csv").write_bytes(CLEAN.replace(old, new).encode(errors="surrogateescape"))
    with pytest.raises(InputError, match=message):
        corral.assess("logs.csv", "uniform", estimators=["is"])
    assert cli("ope", "logs.csv", "--policy", "uniform")[:2] == (2, "")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"episode": [1] * 4, "t": [0, 1, 2, 4]}, "row 4, column 't': .* from step 2 to 4"),
        ({"episode": [1] * 4, "cluster": [1, 1, 2, 2]}, "row 3, column 'cluster'"),
        ({"obs": ["1", "2", "?", "3"]}, "row 3, column 'obs'"),
        ({"obs": [[1.0], [2.0], [None], [3.0]]}, "row 3, column 'obs'"),
        (
            {"action_prob": [0.5] * 4, "action_logp": [-0.693, -0.693, -2, -0.693]},
            "row 3, .* action_logp says",
        ),
    ],
)
def test_bad_tables(columns, message):
    with pytest.raises(InputError, match=message):
        read_logs({"reward": [0] * 4, **columns}, {})


def test_bad_files():
    with pytest.raises(InputError, match="row 2, column 'reward': NaN"):
        read(LINES.replace("-2.0", "NaN"), "logs.jsonl")
    with pytest.raises(InputError, match="line 3: not valid JSON"):
        read(LINES[:-9], "logs.jsonl")
    with pytest.raises(InputError, match="Cannot read"):
        read(CLEAN, "logs.parquet")
    with pytest.raises(InputError, match=r"Did you mean 'logs\.jsonl'"):
        read_logs("log.jsonl", {})
    pl.DataFrame(ROWS).write_parquet("logs.parquet", metadata={"corral_log_format": "2"})
    with pytest.raises(InputError, match="needs a later Corral"):
        read_logs("logs.parquet", {})


@given(
    st.integers(0, len(CLEAN)), st.integers(0, 9), st.text('01a,;"[]{}\n\r\t.-', max_size=4), st.booleans()
)
def test_a_damaged_file_is_read_or_refused(at, removed, added, is_json):
    content = LINES if is_json else CLEAN
    try:
        logs = read(content[:at] + added + content[at + removed :], "logs.jsonl" if is_json else "logs.csv")
    except InputError as error:
        assert "logs." in str(error)
    else:
        assert np.isfinite(logs.rewards).all()


def test_rllibs_batches():
    def batch(rows, **more):
        names = {
            "eps_id": "episode",
            "actions": "action",
            "rewards": "reward",
            "dones": "terminated",
            "action_prob": "action_prob",
        }
        columns = {theirs: [row[ours] for row in rows] for theirs, ours in names.items()}
        return {
            "type": "SampleBatch",
            **columns,
            "obs": packed(np.array([row["obs"] for row in rows])),
            **more,
        }

    assert_clean(read("\n".join(json.dumps(batch(rows)) for rows in (ROWS[:1], ROWS[1:])), "logs.json"))
    both = {
        "type": "MultiAgentBatch",
        "count": 3,
        "policy_batches": {"one": batch(ROWS), "two": batch(ROWS[:2], agent_index=[0, 1])},
    }
    with pytest.raises(InputError, match="choose one of one, two with --policy-batch"):
        read(json.dumps(both), "logs.json")
    assert_clean(read_logs("logs.json", {}, policy_batch="one"))
    agents = read_logs("logs.json", {}, policy_batch="two").episodes
    assert (agents.lengths.tolist(), agents.clusters.tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_packed_arrays_are_read_and_never_run(protocol):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    table = np.arange(6).reshape(2, 3)
    for array in (table.astype(">f4"), table.astype(np.uint8).T, list(table), np.float64(2)):
        assert np.array_equal(rllib.unpack(packed(array, protocol)), array)
    for text in (
        packed(Trap(), protocol),
        packed(np.array([Trap()]), protocol),
        packed(table, protocol)[:-12],
    ):
        with pytest.raises(InputError, match="not a packed array of numbers"):
            rllib.unpack(text)
    assert not Path("sprung").exists()


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the public data in ../shared/data")
class TestPublicData:
    @pytest.mark.parametrize(
        ("name", "lengths", "is_ended", "width"),
        [
            ("cartpole-small.json", [56, 20, 26], True, 4),
            ("cartpole-rows.jsonl", [56, 20, 26], True, 4),
            ("cartpole-rows.parquet", [21], False, 4),
            ("pendulum-small.json", [40], False, 3),
        ],
    )
    def test_rllib(self, name, lengths, is_ended, width):
        logs = read_logs(DATA / "rllib" / name, {})
        assert logs.episodes.lengths.tolist() == lengths and (logs.episodes.is_ended == is_ended).all()
        assert logs.states.values.shape == (sum(lengths) + len(lengths), width) and not logs.warnings
        assert width == 4 or np.hypot(*logs.states.values.T[:2]) == pytest.approx(1)

    def test_open_bandit(self):
        columns = {"action": "item_id", "reward": "click", "action_prob": "propensity_score"}
        result = corral.assess(DATA / "obd/women-bts.csv", "uniform", columns=columns)
        assert [round(result.estimates[name].value, 7) for name in ("is", "wis")] == [0.0074376, 0.0023730]
        assert (
            round(result.ess, 2) == 2.08
            and result.verdict == "cannot tell"
            and "sample size" in result.warnings[0]
        )
        assert (
            corral.assess(DATA / "obd/women-random.csv", "uniform", columns=columns).behavior_value == 0.0046
        )


def test_a_negative_in_brackets_is_negative():
    assert_clean(read(CLEAN.replace(",-2,", ",(2.00),")))


def test_a_thousands_point_beside_decimal_commas_is_refused():
    with pytest.raises(InputError, match=r"row 3, column 'reward': 1\.250 may be a decimal or thousands"):
        read("reward;action_prob\n980;0,5\n1.250;0,5\n")


@pytest.mark.parametrize(
    "names", [("(direct)", "(not set)"), ("[none]", "b"), ("$5", "10%"), (2**62, 2**62 + 1)]
)
def test_names_may_look_like_lists_or_numbers(names):
    logs = read("action,reward\n" + "".join(f"{name},1\n" for name in names))
    assert logs.actions[:, 0].tolist() == list(map(str, names))


def test_a_column_keeps_its_role_when_it_is_also_observed_or_the_cluster():
    logs = read("episode,t,reward\na,1,2\nb,0,3\na,0,1\n", obs="t", cluster="episode")
    assert logs.rewards.tolist() == [1, 2, 3] and logs.episodes.lengths.tolist() == [2, 1]


def test_a_role_can_be_left_empty():
    text = "episode,agent,reward\na,Ann,1\na,Bo,1\n"
    assert "--column agent=" in read(text).notes[0] and len(read(text, agent="").episodes) == 1


def test_keys_are_joined_across_files_by_name():
    for name, obs in (
        ("a", {"x": 1, "y": 2, "z": 3}),
        ("b", {"y": 5, "z": 6, "x": 4}),
        ("c", {"x": 1, "y": 2, "w": 3}),
    ):
        Path(f"{name}.jsonl").write_text(json.dumps({"obs": obs, "reward": 1}))
    assert read_logs("[ab].jsonl", {}).states.values.tolist() == [[1, 2, 3], [4, 5, 6]]
    with pytest.raises(InputError, match="'w' is in only one"):
        read_logs("*.jsonl", {})


def test_a_pattern_enters_folders_reads_each_file_once_and_says_what_it_left_out(capfd):
    Path("logs/old").mkdir(parents=True)
    for name in ("a.csv", "old/b.csv", "c.csv.gz"):
        Path("logs", name).write_text(f"reward,note\n1,{name}\n")
    Path("logs/empty.csv").touch()
    assert len(read_logs(["logs/*", Path("logs/a.csv").resolve()], {}).rewards) == 2
    assert "logs/c.csv.gz, logs/empty.csv" in capfd.readouterr().err


def test_one_row_in_two_files_does_not_split_every_episode():
    Path("1.csv").write_text("episode,t,reward\na,10,1\nb,11,1\nc,12,1\n")
    Path("2.csv").write_text("episode,t,reward\nc,12,1\na,13,1\nb,14,1\n")
    with pytest.raises(InputError, match="this step twice"):
        read_logs("*.csv", {})


def test_rows_in_memory_keep_late_fractions():
    assert read_logs([{"reward": 1}] * 200 + [{"reward": 0.5}], {}).rewards[-1] == 0.5


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "logs.csv", "is empty"),
        ("reward,action\n1,a,,7\n", "logs.csv", "more cells"),
        ('reward,action\n1,24" tv\n1,b\n1,c\n', "logs.csv", "double quote"),
        ('{"reward": 1, "action": " "}', "logs.jsonl", "the cell is empty"),
        ('{"type": "SampleBatch", "rewards": [1, 1], "terminateds": [true]}', "logs.json", "1 values for 2"),
        (
            "t,reward,done\n" + "".join(f"{t},1,0\n" for t in [99, *range(99, 70, -1)]),
            "logs.csv",
            "this time",
        ),
    ],
)
def test_what_could_be_misread_is_refused(content, name, message):
    with pytest.raises(InputError, match=message):
        read(content, name)
