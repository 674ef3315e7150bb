import tarfile

import numpy as np
import pytest
import torch
from helpers import small_replay, toy, weights
from stored import FIXTURES
from toys import Gated, Masked

import corral
from corral import DQN, InputError
from corral.algorithms.dqn import algorithm as dqn_module
from corral.control.batches import Transitions


@pytest.mark.parametrize(
    ("double", "legal", "later"), [(True, [], 10), (False, [], 30), (True, [1, 0, 1], 20)]
)
def test_targets_by_hand(double, legal, later, engine):
    """Dueling outputs (2, 5, 2 | 1) are the values (0, 3, 0). The target's values are (20, 10, 30)."""
    model = {"hidden": [], "dueling": True}
    config = small_replay("dqn", env=toy("Masked", sizes=[3]), model=model, double=double, engine=engine)
    dqn = config.build()
    for network, outputs in (
        (dqn.policy.network, [2, 5, 2, 1]),
        (dqn.learner.targets["q"], [0, -10, 10, 20]),
    ):
        network.head.layers[0].bias.data[:] = torch.tensor(outputs)
    zeros, masks, column = np.zeros((1, 2), np.float32), np.array([legal], bool), np.ones(1, np.float32)
    metrics, errors = dqn.learner.gradient(
        Transitions(zeros, masks, column[None], 2 * column, column / 2, zeros, masks, column / 4)
    )
    assert errors == pytest.approx([error := 3 - (2 + later / 2)])
    assert metrics["loss"] == pytest.approx((abs(error) - 0.5) / 4) and metrics["q"] == 3


def test_an_edit_to_the_losss_source_is_noticed(monkeypatch, capsys):
    monkeypatch.setattr(
        dqn_module, "huber_loss", lambda values, targets, **_: (values - targets).square() / 2
    )
    dqn = small_replay("dqn").build()
    assert [dqn.step()["engine"] for _ in range(2)] == ["fused", "torch"]
    assert "the fused kernel's gradient is not that of the loss" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["info", "observation", "method"])
@pytest.mark.parametrize("mode", [None, "NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_masks_are_obeyed_in_exploring_evaluating_and_acting(mode, source):
    env = toy("masked_vector", mode=mode, source=source) if mode else toy("Masked", source=source)
    policy = corral.load_policy(corral.train(small_replay("dqn", env=env, epsilon=0.5, eval={"episodes": 3})))
    game = Masked(source)
    observation, _ = game.reset(seed=0)
    (mask,) = game.masks
    chances = np.exp([policy.log_prob(observation, action, mask=mask) for action in range(6)])
    assert sorted(chances[mask == 1]) == pytest.approx([0.25, 0.75]) and not chances[mask == 0].any()
    assert policy.act(observation, mask=mask) == chances.argmax()
    rng = np.random.default_rng(0)
    drawn = [policy.act(observation, mask=mask, deterministic=False, rng=rng) for _ in range(150)]
    np.testing.assert_allclose(np.bincount(drawn, minlength=6) / 150, chances, atol=0.1)


def test_one_legal_action_of_2000_stays_finite(engine):
    run = corral.train(small_replay("dqn", env=toy("Masked", sizes=[2000], legal=1), engine=engine))
    assert np.isfinite(run.metrics()[-1]["loss"]) and weights(corral.load_policy(run)).isfinite().all()


def test_dqn_learns_from_pixels():
    model = {"convolutions": [[8, 3, 2], [8, 3, 2]], "image_features": 16, "hidden": []}
    config = small_replay(
        "dqn", env=toy("Spot"), model=model, lr=5e-3, minibatch_size=32, stop={"steps": 1000}
    )
    assert corral.evaluate(corral.train(config)).mean > 0.9


def test_the_target_network_starts_from_the_policy_that_it_was_given():
    class Watching(DQN):
        def loss(self, batch, prediction):
            pairs = zip(self.learner.targets["q"].parameters(), self.policy.network.parameters(), strict=True)
            assert all(torch.equal(*pair) for pair in pairs) == (self.updates % 5 == 0)
            return super().loss(batch, prediction)

    corral.train(small_replay("dqn", seed=1), "first")
    dqn = small_replay("dqn", algorithm=Watching, init_from="first", target_every_updates=5).build()
    assert torch.equal(weights(dqn.policy), weights(corral.load_policy("first")))
    assert [dqn.step()["updates"] for _ in range(3)] == [0, 8, 16]


def test_epsilon_follows_its_schedule_and_one_key_changes_the_default():
    dqn = small_replay("dqn", **{"epsilon.steps": 124}).build()
    assert [dqn.step()["epsilon"] for _ in range(5)][1::3] == pytest.approx([0.525, 0.05])


@pytest.mark.parametrize("actions", ["box", "multi_discrete"])
def test_other_actions_are_refused(actions):
    with pytest.raises(InputError, match="DQN needs one Discrete action"):
        small_replay("dqn", env=toy("strict", actions=actions)).build()


def test_a_run_and_a_policy_from_before_layer_norm_go_on_without_it():
    with tarfile.open(FIXTURES / "format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    stored = corral.Run("dqn").config
    assert (stored.model.layer_norm, stored.normalize_observations) == (False, False)
    assert (stored.replay.n_step, stored.target_every_updates) == (3, 100)
    started = corral.train(corral.load_config("dqn", env=stored.env.id, init_from="dqn", stop={"steps": 64}))
    assert (started.config.model.layer_norm, started.config.normalize_observations) == (False, False)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (True, True)),
        ({"model.hidden": []}, (False, True)),
        ({"model.network": Gated}, (False, False)),
        ({"model.network": Gated, "normalize_observations": True}, (False, True)),
    ],
)
def test_the_default_normalisations_suit_the_network(keys, expected):
    policy = corral.DQNConfig(env="CartPole-v1").replace(**keys).build().policy
    has_layer_norm = any(isinstance(part, torch.nn.LayerNorm) for part in policy.network.modules())
    assert (has_layer_norm, policy.normalizer is not None) == expected


def test_a_layer_norm_that_cannot_be_had_is_refused():
    with pytest.raises(InputError, match="needs hidden layers"):
        corral.load_config("dqn", env="CartPole-v1", model={"hidden": [], "layer_norm": True})


@pytest.mark.parametrize(("reward", "warns"), [(-100, True), (10, False)])
def test_large_rewards_are_pointed_out(reward, warns, caplog):
    small_replay("dqn", env=toy("Constant", reward=reward)).build().step()
    assert ("does not scale them" in caplog.text) == warns
