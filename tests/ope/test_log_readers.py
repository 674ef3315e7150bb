"""Logs that could be misread without a word, and ordinary ones that must be read."""

import csv
import json
import pickle
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import python, small
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from scipy.stats import norm

import corral
from corral import InputError
from corral.data.logs import read_logs


def write(name, text):
    Path(name).write_text(text)
    return name


def estimate(logs, policy, **columns):
    return corral.assess(logs, policy, columns=columns, estimators=["is"], gamma=0.5)


def value(logs, policy, **columns):
    return estimate(logs, policy, **columns).estimates["is"].value


def either(is_second):
    return np.stack([~is_second, is_second], 1)


def save(rows, stem, kind):
    """A file of the rows, written without the library that reads it."""
    file = Path(f"{stem}.{kind.split()[0]}")
    if kind == "parquet":
        parquet.write_table(pa.Table.from_pylist(rows), file)
    elif kind in ("json", "jsonl"):
        lines = "\n".join(json.dumps(row, default=str) for row in rows)
        file.write_text(lines if kind == "jsonl" else json.dumps(rows, default=str, indent=1))
    else:
        with file.open("w", newline="") as stream:
            delimiter = {"csv": ",", "csv ;": ";", "tsv": "\t"}[kind]
            writer = csv.DictWriter(stream, list(rows[0]), delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)
    return str(file)


@settings(max_examples=30)
@given(
    st.integers(0, 10**6),
    st.lists(st.sampled_from(["parquet", "json", "jsonl", "csv", "csv ;", "tsv"]), min_size=1, max_size=12),
    st.sampled_from(["steps", "times", "no t"]),
    st.sampled_from([(0, 1), ("hold", "10"), (4.99, 7.5)]),
)
def test_any_format_and_order_gives_the_same_estimate(seed, kinds, timing, actions):
    rng, episodes, returns = np.random.default_rng(seed), [], []
    for episode in range(8):
        rows, weight, total = [], 1.0, 0.0
        for t in range(length := int(rng.integers(2, 5))):
            speed, size, taken = rng.normal(), "36" if t == 1 and seed % 2 else "XL", (episode + t) % 2
            reward, chance = rng.normal(), rng.uniform(0.2, 0.8)
            weight *= (0.8 if taken == (speed > 0 and size == "XL") else 0.2) / chance
            total += 0.5**t * reward
            time = datetime(2024, 1, 31, 23) + timedelta(minutes=45 * t + episode)
            rows.append(
                {"episode": episode, "speed": [speed, 1.0], "size": size}
                | ({} if timing == "no t" else {"t": t if timing == "steps" else time})
                | {"action": actions[taken], "cost": -reward, "action_prob": chance, "done": t == length - 1}
                | {"note": 'a, "b";\nc'}
            )
        episodes.append(rows)
        returns.append(weight * total)
    turns = rng.permutation([at for at, rows in enumerate(episodes) for _ in rows])
    rows = [episodes[at].pop(0) for at in turns]
    if timing != "no t":
        rng.shuffle(rows)
    folder, parts = mkdtemp(dir="."), np.array_split(np.arange(len(rows)), len(kinds))
    files = [
        save([rows[at] for at in part], f"{folder}/part-{number}", kind)
        for number, (part, kind) in enumerate(zip(parts, kinds, strict=True))
    ]
    listed = sorted(files) if timing == "no t" and len(set(kinds)) == 1 else files
    listed = listed if timing == "no t" else list(rng.permutation(files))
    frame = pd.DataFrame(rows)

    def policy(obs):
        second = np.where((obs[:, 0] > 0) & (obs[:, 2] == "XL"), 0.8, 0.2)
        return {actions[0]: 1 - second, actions[1]: second}

    for logs in (folder, listed, rows, frame, frame.to_dict("list"), pl.DataFrame(rows)):
        assert value(logs, policy, reward="-cost", obs="speed,size") == pytest.approx(np.mean(returns))


def test_a_leading_minus_negates_a_column(cli):
    logs = {"_cost": [1, 3], "-x": [5, 5], "x": [1, 2], "nlp": [np.log(2)] * 2, "action": [0, 1]}
    assert value(logs, "uniform", reward="-_cost", action_logp="-nlp") == pytest.approx(-2)
    assert read_logs(logs, {"reward": "-x", "obs": "x,-_cost"}).rewards.tolist() == [5, 5]
    assert read_logs(logs, {"reward": "x", "obs": "x,-_cost"}).states.values.tolist() == [[1, -1], [2, -3]]
    write("a.csv", "Costs\nunit cost,action,action_prob\n1,0,0.5\n3,1,0.5\n")
    outcome = cli("ope", "a.csv", "--policy", "uniform", "--column", "reward=-unit_cost", "--json")
    assert json.loads(outcome.out)["behavior_value"] == -2
    for columns, message in [({"reward": "-cost"}, "no column"), ({"reward": "x", "t": "-x_"}, "negates")]:
        with pytest.raises(InputError, match=message):
            read_logs(logs, columns)
    with pytest.raises(InputError, match="no column '_x'"):
        read_logs(logs, {"reward": "_x"})


def test_a_pattern_sorts_its_columns_and_warns_if_the_table_differs():
    logs = {"u_years": [1, 2], "u_age": [30, 40], "action": [0, 1], "reward": [0, 1], "action_prob": 0.5}

    def warnings(policy, obs):
        return [text for text in estimate(logs, policy, obs=obs).warnings if "pattern" in text]

    def policy(obs):
        return either(obs[:, 0] > 35)

    assert value(logs, policy, obs="u_*") == 1
    assert "obs=u_years,u_age" in warnings(policy, "u_*")[0] and "u_age,u_years" in warnings(policy, "u_*")[0]
    assert not warnings(policy, "u_years,u_age") and not warnings("uniform", "u_*")
    wide = {"reward": [0], **{f"x_{n}": [n] for n in range(5)}}
    assert read_logs(wide, {"obs": "x_[1-3]"}).states.values.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("names", [("01", "02"), ("1", "2"), ("1.1", "1.10"), ("true", "false"), ("7", "7b")])
@pytest.mark.parametrize("kind", ["frame", "parquet", "jsonl", "json"])
def test_typed_text_reaches_a_function_as_text(names, kind):
    rows = [{"obs": names[n > 0], "action": 1, "reward": 2**n, "action_prob": 0.5} for n in range(4)]
    logs = pd.DataFrame(rows) if kind == "frame" else save(rows, "a", kind)
    assert value(logs, lambda obs: either(obs == names[1])) == 2 * (2 + 4 + 8) / 4


def test_numbers_held_as_text_still_serve_what_needs_numbers():
    logs = {"obs": ["0.25", "0.75"], "action": ["01", "02"], "reward": ["1", "3"], "action_prob": "0.5"}
    result = estimate(logs, lambda obs: {"01": obs < 0.5, "02": obs > 0.5})
    assert result.estimates["is"].value == 4 and "as numbers" in result.notes[-1]
    assert read_logs(logs, {}).states.values.tolist() == [[0.25], [0.75]]
    assert value(logs | {"obs": ["00", "01"]}, lambda obs: {1: 1 - obs, 2: obs}) == 4
    assert len(read_logs({"episode": ["1", "01"], "reward": [0, 0]}, {}).episodes) == 2
    assert "01 too" in read_logs(write("a.csv", "obs,reward\n01,1\n"), {}).notes[-1]


@pytest.mark.parametrize(
    "cell",
    [
        "[np.float64(0.63), np.float64(-1.0)]",
        "(np.int64(1), np.int64(2))",
        "np.float32(0.63)",
        "array([0.63, 1.  ], dtype=float32)",
        "tensor([[1, 2]])",
        "tensor(0.6300)",
        "tf.Tensor([0.63 1.], shape=(2,), dtype=float32)",
        "[Decimal('0.63')]",
    ],
)
def test_a_printed_array_is_no_name(cell):
    with pytest.raises(InputError, match=r"row 2, column 'obs': .* is a printed Python object"):
        read_logs(write("a.csv", f'obs,reward\n"{cell}",1\n'), {})


def test_names_that_never_recur_draw_a_warning():
    def warnings(cells):
        return read_logs({"obs": cells, "reward": [0] * 40}, {}).warnings

    assert "nearly every value is distinct" in warnings([f"{n}|{n / 7}" for n in range(40)])[0]
    assert not warnings([f"plan({n % 4})" for n in range(40)])


def test_interleaved_episodes_need_names():
    def logs(t):
        return read_logs({"t": t, "terminated": [0, 0, 0, 1, 1, 1], "reward": [0] * 6}, {})

    for t in ([0, 0, 0, 1, 1, 1], [1, 1, 1, 2, 2, 2]):
        with pytest.raises(InputError, match="row 2, column 't': t repeats in an episode"):
            logs(t)
    assert "t repeats" in logs(["2024-01-01"] * 3 + ["2024-01-02"] * 3).warnings[0]
    clock = logs([100, 100, 107, 110, 120, 130])
    assert clock.episodes.lengths.tolist() == [4, 1, 1] and not clock.warnings


def test_files_follow_in_numeric_order_unless_a_list_says_otherwise():
    names = [write(f"part-{n}.csv", f"episode,reward\na,{n}\n") for n in (1, 10, 2)]
    for logs in (".", "part-*", names):
        assert read_logs(logs, {}).rewards.tolist() == [1, 2, 10]
    assert read_logs(names[::-1], {}).rewards.tolist() == [2, 10, 1]


@pytest.mark.parametrize("at", [0, 1, 2])
@pytest.mark.parametrize(("opening", "closing"), [('"', '"'), ('"big', 'one"')])
def test_stray_quotes_that_join_rows_draw_a_warning(at, opening, closing):
    def file(notes):
        rows = [["action", "reward"], *([str(n % 2), "1"] for n in range(30))]
        for number, row in enumerate(rows):
            row.insert(at, notes.get(number, "note"))
        return write("a.csv", "".join(",".join(row) + "\n" for row in rows))

    assert "a.csv, row 6: a double quote" in read_logs(file({5: opening, 25: closing}), {}).warnings[0]
    fine = read_logs(file({5: '"Dear Bo,\nthanks, and\nbye"', 9: '"24"" tv"'}), {})
    assert len(fine.rewards) == 30 and not fine.warnings


def test_identical_files_count_once(capfd):
    for name, reward in (("log.csv", 1), ("log (1).csv", 1), ("other.csv", 2)):
        write(name, f"reward\n{reward}\n")
    assert read_logs(".", {}).rewards.tolist() == [1, 2]
    assert "log (1).csv is identical to log.csv" in capfd.readouterr().err


def test_a_point_among_semicolons_may_part_thousands():
    def rewards(*cells, chance="1", delimiter=";"):
        lines = ["reward;action_prob", *(f"{cell};{chance}" for cell in cells)]
        return read_logs(write("a.csv", "\n".join(lines).replace(";", delimiter)), {}).rewards.tolist()

    for cells, chance in [(("950", "1.250", "800"), "0.5"), (("2.375", "1.250"), "1")]:
        with pytest.raises(InputError, match="may be a decimal or thousands"):
            rewards(*cells, chance=chance)
    assert rewards("950", "1.250", "0.5") == [950, 1.25, 0.5]
    assert rewards("2.375", "1.250", chance="0.500") == [2.375, 1.25]
    assert rewards("950", "1.250", delimiter=",") == [950, 1.25]


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "json"])
def test_a_dotted_name_reads_a_field(kind):
    rows = [{"info": {"paid": {"cost": n}, "say": 'a "b"\n', "zip": "01"}, "a.b": 7} for n in (1, 2)]
    logs = read_logs(save(rows, "a", kind), {"reward": "-info.paid.cost", "obs": "a.b,Info.zip"})
    assert logs.rewards.tolist() == [-1, -2] and logs.states.values.tolist() == [[7, "01"]] * 2
    with pytest.raises(InputError, match="Did you mean 'paid'"):
        read_logs(f"a.{kind}", {"reward": "info.payd"})


def test_parquet_with_extension_types(recwarn, capfd):
    class Tensor(pa.ExtensionType):
        def __init__(self, metadata):
            self._metadata = metadata
            super().__init__(pa.large_list(pa.float32()), "some.tensor")

        def __arrow_ext_serialize__(self):
            return self._metadata

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, metadata):
            return cls(metadata)

    for kind in (Tensor(b"[2]"), Tensor(pickle.dumps((2,)))):
        obs = pa.ExtensionArray.from_storage(kind, pa.array([[1, 2], [3, 4]], kind.storage_type))
        parquet.write_table(pa.table({"obs": obs, "reward": [0, 1]}), "a.parquet")
        assert read_logs("a.parquet", {}).states.values.tolist() == [[1, 2], [3, 4]]
    fixed = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8.0).reshape(2, 2, 2))
    parquet.write_table(pa.table({"obs": fixed, "reward": [0, 1]}), "a.parquet")
    assert read_logs("a.parquet", {}).states.values.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert not recwarn.list and not capfd.readouterr().err


def test_a_blank_first_heading_does_not_hide_the_header():
    with pytest.raises(InputError, match="Choose from: item, click"):
        read_logs(write("a.csv", "My shop,,\n,item,click\n0,hat,1\n"), {})
    assert read_logs(write("a.csv", ",event,reward\n0,reward,5\n"), {}).rewards.tolist() == [5]


def test_a_pandas_frame_needs_no_pyarrow_and_its_unused_columns_may_hold_anything():
    code = """
import sys; sys.modules["pyarrow"] = None
import numpy as np, pandas as pd
from corral.data.logs import read_logs
frame = pd.DataFrame({
    "episode": ["a", "a"], "t": pd.to_datetime(["2024-01-02", "2024-01-01"], utc=True).as_unit("s"),
    7: [1, object()],
    "obs": [np.ones(2), np.zeros(2)], "action": pd.Categorical(["x", "y"]),
    "reward": pd.array([1, 2], "Int64"),
})
logs = read_logs(frame.set_index("episode"), {})
print(logs.rewards.tolist(), logs.states.values.tolist(), logs.actions.tolist())
"""
    assert python(code).strip() == "[2.0, 1.0] [[0.0, 0.0], [1.0, 1.0]] [['y'], ['x']]"


def test_prices_are_discrete_actions():
    logs = {"action": np.float32([9.99, 14.5] * 2), "reward": [1, 2, 3, 4], "action_prob": 0.5}
    assert value(logs, "uniform") == 2.5
    assert value(logs, lambda obs: [{9.99: 1}] * len(obs)) == 2
    assert value(logs, lambda obs: [{"14.50": 1}] * len(obs)) == 3
    assert value(logs, lambda obs: [[0, 1]] * len(obs)) == 3
    with pytest.raises(InputError, match="look continuous"):
        value(logs | {"action": [0.1, 0.2, 0.3, 0.4]}, "uniform")


@pytest.mark.parametrize(
    "times",
    [
        ("2024-01-09 23:00:00 UTC", "2024-01-10 01:00:00.25 UTC", "2024-01-10 01:00:00.5 UTC"),
        ("2024-01-10 12:30 AM", "2024-01-10 11:00 AM", "2024-01-10 1:00 PM"),
        ("12/31/2023 11:00:00 PM", "1/9/2024 12:00:00 PM", "1/10/2024"),
        ("31/01/2024 09:00", "01/02/2024 08:00", "13/02/2024 07:00"),
        ("2024/1/9", "2024/1/10", "2024/02/01"),
        ("30 Jan 2024 09:00", "February 1, 2024 8:00 AM", "01-Dec-2024"),
        ("1/2/24", "1/3/24", "1/10/24"),
        ("2024/01/10 09:00 +02:00", "2024/01/10 08:00 UTC", "2024/01/10 04:00 -0500"),
        ("1700000000000000001", "1700000000000000002", "1700000000000000003"),
    ],
)
def test_times_as_people_write_them(times):
    text = "episode,t,reward\n" + "".join(f'a,"{times[at]}",{at}\n' for at in (2, 0, 1))
    assert read_logs(write("a.csv", text), {}).rewards.tolist() == [0, 1, 2]


def test_a_date_is_refused_if_its_two_readings_order_the_rows_differently():
    with pytest.raises(InputError, match="01/02/2024 may have its day or its month first"):
        read_logs({"episode": [1, 1], "t": ["01/02/2024", "02/01/2024"], "reward": [0, 1]}, {})


@pytest.mark.parametrize("kind", ["frame", "parquet", "jsonl", "csv"])
def test_a_name_is_never_a_regular_expression(kind):
    rows = [{"^r.*$": 2, "reward": 1, "*": "x", "rest": 3}]
    logs = rows if kind == "frame" else save(rows, "a", kind)
    assert read_logs(logs, {}).rewards.tolist() == [1]
    assert read_logs(logs, {"reward": "^r.*$", "obs": "*"}).rewards.tolist() == [2]


def test_actions_that_were_logged_before_clipping():
    run = corral.train(small(env={"id": "Pendulum-v1", "kwargs": {"max_episode_steps": 10}}, engine="torch"))
    policy, state = corral.load_policy(run), np.float32([1, 0, 0])
    # A Gaussian's log-density is a parabola, which three points inside the bounds fix.
    curve = np.polyfit([-1, 0, 1], [policy.log_prob(state, [at]) for at in (-1, 0, 1)], 2)
    actions = np.array([0.5, 2.6, -3.0, -1.0])
    logs = {
        "obs": [state] * 4,
        "action": actions,
        "reward": [1, 2, 3, 4],
        "action_logp": norm.logpdf(actions),
    }
    result = corral.assess(logs, run, target_mode="stochastic")
    weights = np.exp(np.polyval(curve, actions)) / norm.pdf(actions)
    assert result.estimates["is"].value == pytest.approx(np.mean(weights * [1, 2, 3, 4]), rel=1e-3)
    assert any("2 actions lie outside" in note for note in result.notes)
    clipped = corral.assess(logs | {"action": actions.clip(-2, 2)}, run, estimators=["dm"])
    assert corral.assess(logs, run, estimators=["dm"]).estimates == clipped.estimates
    with pytest.raises(InputError, match="outside the space"):
        corral.assess(logs | {"action": 100 * actions}, run)
