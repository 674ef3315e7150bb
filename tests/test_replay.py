"""The buffer is held to a plain list of everything that happened."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import TOYS, needs, small_replay, toy
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral import InputError, preflight
from corral.control.config.env import EnvConfig
from corral.control.envs.make import make_local_envs
from corral.control.replay import buffer, kernels
from corral.control.replay.buffer import ReplayBuffer
from corral.control.replay.priorities import SumTree
from corral.fused.draws import source_of

ENVS = [toy("stacked"), toy("Frames"), toy("Masked")] + [
    toy("counters", mode=mode, reuse_array=True) for mode in ("NEXT_STEP", "SAME_STEP", "DISABLED")
]


def filled(env, steps, depth=None, **config):
    """A buffer, and each env's transitions. An action is stored as the number of its transition there."""
    with closing(make_local_envs(EnvConfig(**env), 2, seed=0)) as envs:
        stated = {"frame_stack": depth} if envs.observation_codec.has_pixels else {}
        replay = ReplayBuffer(
            envs, corral.DQNConfig(env=env, gamma=0.5, replay={"n_step": 1, **config, **stated})
        )
        history = [[], []]
        for _ in range(steps):
            observations, masks = envs.observations, envs.masks
            step = envs.step(masks.argmax(axis=1) if masks.size else np.zeros(2, int))
            replay.add(observations, masks, np.float32([[len(own)] for own in history]), step)
            for index in step.valid.nonzero()[0]:
                history[index].append(
                    (
                        observations[index],
                        masks[index],
                        step._make(a[index] if i < 6 else a for i, a in enumerate(step)),
                    )
                )
    return replay, history


@given(
    st.sampled_from(ENVS),
    st.integers(2, 60),
    st.integers(24, 90),
    st.integers(1, 4),
    st.booleans(),
    st.sampled_from([None, 3]),
)
def test_every_transition_is_what_happened(env, steps, size, n_step, prioritized, depth):
    """A depth of 3 also takes the colours of an unstacked picture for frames, which must lose nothing."""
    replay, history = filled(env, steps, depth, size=size, n_step=n_step, prioritized=prioritized)
    rows, batch = replay.sample(np.random.default_rng(0), 64, beta=1)
    assert len(replay) and (batch.weights == 1).all()
    for row, got in zip(rows, map(batch._make, zip(*batch, strict=True)), strict=True):
        (observation, mask, _), *_ = ahead = history[row % 2][int(got.actions[0]) :][:n_step]
        steps = [step for *_, step in ahead]
        steps = steps[: next((n + 1 for n, step in enumerate(steps) if step.ended), None)]
        assert got.rewards == pytest.approx(sum(0.5**n * step.rewards for n, step in enumerate(steps)))
        assert got.discounts == (0 if steps[-1].terminated else 0.5 ** len(steps))
        legal = steps[-1].next_masks
        next_mask = (
            legal if legal.any() else ~legal
        )  # Where a final state allows nothing, all counts as legal.
        arrays = got.observations, got.masks, got.next_observations, got.next_masks
        np.testing.assert_equal(arrays, (observation, mask, steps[-1].next_observations, next_mask))


def test_every_transition_is_drawn_equally_often_until_it_makes_way():
    replay, history = filled(toy("Counter"), 30, size=40)
    _, batch = replay.sample(np.random.default_rng(0), 30_000, beta=1)
    numbers, counts = np.unique(batch.actions, return_counts=True)
    # A ring of 20 rows holds 5 episodes of 3 transitions and a final observation.
    assert len(history[0]) == 30 and numbers.tolist() == list(range(15, 30)) and len(replay) == 30
    np.testing.assert_allclose(counts, 2000, rtol=0.1)


@pytest.mark.parametrize(
    ("env", "row_bytes"), [(toy("stacked", depth=4), 4 * 4 + 90), ({"id": "ALE/Pong-v5"}, 84 * 84)]
)
@needs("atari")
def test_each_frame_is_stored_once(env, row_bytes):
    replay, history = filled(env, 40, size=400)
    episodes = sum(1 + sum(step.ended for *_, step in own[:-1]) for own in history)
    (shard,) = replay.state_dict()["replay"]["shards"]
    assert shard["observations"][0].nbytes == row_bytes and replay._written.sum() == 80 + 4 * episodes


@given(st.integers(1, 3000), st.integers(0, 99))
def test_the_tree_draws_in_proportion(size, seed):
    rng, tree = np.random.default_rng(seed), SumTree(size)
    tree.set(np.arange(size), rng.random(size) * 1e9)
    tree.set(np.arange(size), 0.0)
    rows = rng.choice(size, min(size, 4), replace=False)
    tree.set(rows, priorities := rng.random(len(rows)) + 0.01)
    kernels.descend(tree.tree, source_of(rng), drawn := np.zeros(4000, np.int64))
    counts = np.bincount(drawn, minlength=size)
    assert counts[rows].sum() == 4000
    np.testing.assert_allclose(counts[rows] / 4000, priorities / priorities.sum(), atol=0.035)


def test_priorities_and_weights_are_the_papers():
    replay, _ = filled(toy("Counter"), 1, size=40, prioritized=True, alpha=0.5)
    replay.prioritize(np.array([0, 1]), np.float32([-9, 1]))
    rows, batch = replay.sample(np.random.default_rng(0), 8000, beta=0.5)
    assert (rows == 0).mean() == pytest.approx(3 / 4, abs=0.02)
    np.testing.assert_allclose(batch.weights, np.where(rows == 0, 3**-0.5, 1), rtol=1e-5)
    assert replay.state_dict()["replay"]["top_priority"] == pytest.approx(3)


@pytest.mark.parametrize("env", [toy("stacked"), toy("Counter")])
def test_a_shard_keeps_its_name_only_while_it_is_unchanged(env, monkeypatch):
    monkeypatch.setattr(buffer, "_SHARD_BYTES", 800)
    algorithm, seen = (
        small_replay("dqn", env=env, report_steps=2, warmup_steps=999, replay={"size": 90}).build(),
        {},
    )
    for _ in range(100):
        algorithm.step()
        for shard in (shards := algorithm.state_dict()["replay"]["shards"]):
            content = [array.tobytes() for array in shard.values()]
            assert seen.setdefault(shard.name, content) == content
    assert 2 < len(shards) < len(seen) < 100 * len(shards) / 2


def test_checkpoints_share_what_has_not_changed_and_damage_costs_only_its_rows(monkeypatch, capsys):
    monkeypatch.setattr(buffer, "_SHARD_BYTES", 800)
    corral.train(small_replay("dqn", checkpoint={"every_seconds": 0}), "run")
    corral.resume("run", stop={"steps": 128})
    shards = sorted(Path("run/checkpoints/step-0000000128").glob("training.replay-*"))
    links = {shard.stat().st_nlink: shard for shard in shards}
    assert links.keys() == {1, 2, 3}
    links[3].write_bytes(b"rot")
    rows = corral.resume("run", stop={"steps": 160}).metrics()
    assert "fails its checksum. Going on without" in capsys.readouterr().err
    assert rows[3]["replay_transitions"] == 128 and 160 - 30 < rows[4]["replay_transitions"] < 160 - 10
    corral.resume("run", stop={"steps": 192}, env={"kwargs": {"observations": "vector"}})
    err = capsys.readouterr().err
    assert "checksum" not in err and "still holds the old one's transitions" in err


def test_a_run_on_a_large_vector_env_of_its_own_size_is_evaluated():
    run = corral.train(
        small_replay("dqn", env={"id": f"{TOYS}:counters", "kwargs": {"mode": "SAME_STEP", "num_envs": 300}})
    )
    assert corral.evaluate(run, episodes=2).mean == (3 + 6) / 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": {"id": "ALE/Pong-v5"}, "replay": {"size": 10**9}}, r"needs 7,075\.0 GB .* Set replay.size"),
        ({"replay": {"prioritized": True, "beta": 5}}, "needs a beta of at most 1"),
        ({"engine": "fused", "env": toy("Spot")}, "reads no images"),
        ({"replay": {"alpha": 0.9}}, "need replay.prioritized=true"),
        ({"replay": {"frame_stack": 4}}, "with a uint8 stack"),
    ],
)
@needs("atari")
def test_a_buffer_that_cannot_work_is_refused_at_the_start(changes, message):
    with pytest.raises(InputError, match=message):
        preflight.check(small_replay("dqn", **changes))
