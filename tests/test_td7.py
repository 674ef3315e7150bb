import numpy as np
import pytest
import torch
from helpers import assert_same_state, small_replay, toy

import corral
from corral import InputError

WIDE = {"minibatch_size": 600, "model": {"hidden": [48, 40], "embedding": 24}}


def flat(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"env": toy("Target"), "actor_delay": 3, "normalize_observations": True, "max_grad_norm": 0.1},
        {"model": {"hidden": [9, 5], "critic_hidden": [7], "layer_norm": True}, "replay": {"n_step": 3}},
        WIDE,
    ],
)
def test_both_engines_take_the_same_steps(changes):
    config = small_replay("td7", target_every_updates=5).replace(**changes)
    fused, plain = (config.replace(engine=engine).build() for engine in ("fused", "torch"))
    for _ in range(3):
        rows = [
            {key: own for key, own in td7.step().items() if "seconds" not in key} for td7 in (fused, plain)
        ]
    assert rows[0].pop("engine") == "fused" and rows[1].pop("engine") == "torch"
    assert rows[0] == pytest.approx(rows[1], rel=1e-3, abs=1e-5)
    for name, network in fused.learner.networks.items():
        assert flat(network) == pytest.approx(flat(plain.learner.networks[name]), abs=2e-4)
    assert fused.periods.value_range == pytest.approx(plain.periods.value_range, rel=1e-3)


def test_threads_change_nothing():
    def trained(threads):
        td7 = small_replay("td7", threads=threads, **WIDE).build()
        td7.step(), td7.step()
        return td7.state_dict()["trainees"], td7.learner.kernel.shard_count

    (one, shards), (two, _) = trained(1), trained(2)
    assert_same_state(one, two)
    assert shards > 1


def test_encoders_are_handed_down_a_period_at_a_time_and_the_actor_waits(engine):
    td7 = small_replay("td7", engine=engine, target_every_updates=4, report_steps=4, lr=0.01).build()
    learned, ends = td7.learner.networks["encoders"], []
    while td7.updates < 11:
        td7.step()
        ends += [flat(learned).clone()] if td7.updates in (4, 8) else []
    assert torch.equal(flat(td7.periods.older_encoders), ends[0])
    assert torch.equal(flat(td7.learner.targets["encoders"]), ends[1]) and not torch.equal(
        flat(learned), ends[1]
    )
    assert torch.equal(flat(td7.policy.network.encoder), flat(td7.learner.targets["encoders"].state))
    assert {name: own.count for name, own in td7.learner.optimizers.items()} == {
        "critics": 11,
        "actor": 5,
        "encoders": 11,
    }


def test_next_values_are_clipped_to_the_targets_of_earlier_periods(engine):
    """Every reward is 1, so the highest target after k periods is at most 1 + gamma + ... + gamma^(k-1)."""
    env = toy("boxed", name="Constant")
    td7 = small_replay("td7", env=env, engine=engine, gamma=0.5, target_every_updates=8).build()
    for twin in td7.learner.networks["critics"].twins:
        twin.body.layers[-1].bias.data.fill_(50)
    ranges = [td7.step() and td7.periods.value_range.tolist() for _ in range(4)]
    assert ranges == [[0, 0], [0, 1], [0, 1.5], [0, 1.75]]
    leaves = td7.replay._priorities.leaves
    assert leaves.max() == pytest.approx(49**0.4, rel=0.05) and leaves[leaves > 0].min() >= 1


def test_init_from_keeps_the_actions_through_the_first_update():
    config = small_replay("td7", target_every_updates=5, lr=0.01)
    corral.train(config, "first")
    (policy := corral.load_policy("first")).save("alone")
    observations = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)
    for start in "first", "alone":
        later = corral.load_policy(corral.train(config.replace(init_from=start, lr=1e-12)))
        assert later.act(observations) == pytest.approx(policy.act(observations), abs=1e-6)


@pytest.mark.parametrize(
    ("env", "message"), [(toy("strict"), "a Box of actions"), (toy("boxed", name="Spot"), "no images")]
)
def test_other_spaces_are_refused(env, message):
    with pytest.raises(InputError, match=message):
        small_replay("td7", env=env).build()
