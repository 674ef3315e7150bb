import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import small_replay, toy
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from toys import Strict

import corral
from corral import SAC, InputError
from corral.control.networks.ensembles import run_together
from corral.control.networks.mlp import MLP
from corral.functional.distributions import SquashedGaussian


@given(st.floats(-2, 2), st.floats(-3, 0.5), st.floats(-3, 3))
def test_squashed_log_probabilities_are_torchs(mean, log_std, noise):
    mean, log_std, noise = (torch.tensor([[value]], dtype=torch.float64) for value in (mean, log_std, noise))
    action, log_prob = SquashedGaussian(mean, log_std).sample_with_log_prob(noise)
    expected = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform()).log_prob(action)
    torch.testing.assert_close(log_prob, expected[0])
    torch.testing.assert_close(SquashedGaussian(mean, log_std).log_densities(action), expected)


def test_a_saturated_action_has_an_exact_log_probability_and_gradient():
    mean = torch.tensor([[50.0]], requires_grad=True)
    action, log_prob = SquashedGaussian(mean, torch.zeros(1, 1)).sample_with_log_prob(torch.zeros(1, 1))
    log_prob.backward()
    assert action == 1 and mean.grad == 2
    assert log_prob.item() == pytest.approx(100 - math.log(4) - math.log(math.tau) / 2)


def test_the_density_in_the_envs_units_sums_to_one():
    def env():
        return Strict(spaces.Box(-1, 1, (1,)), spaces.Box(np.float32([10, 3]), np.float32([50, 3])))

    policy = small_replay("sac", env=env).build().policy
    assert quad(lambda x: np.exp(policy.log_prob([0.5], [x, 3])), 10, 50, epsabs=1e-4)[0] == pytest.approx(
        1, 1e-3
    )
    assert policy.log_prob([0.5], [51, 3]) == -np.inf < policy.log_prob([0.5], [50, 3])


def test_networks_run_together_as_they_do_alone():
    torch.manual_seed(0)
    networks = [
        MLP([3, 5, 2], "relu", 1),
        MLP([3, 5, 2], "tanh", 1),
        MLP([3, 5, 2], "relu", 1),
        torch.nn.Linear(3, 1),
    ]
    networks += [networks[0], MLP([3, 5, 2], "tanh", 1)]
    networks += [MLP([3, 5, 4, 2], "elu", 1, layer_norm) for layer_norm in (True, False, True, False)]
    inputs, parameters = torch.randn(10, 7, 3), list(torch.nn.ModuleList(networks).parameters())
    for parameter in parameters:
        torch.nn.init.normal_(parameter)
    ways = (
        run_together(networks, inputs),
        [network(own) for network, own in zip(networks, inputs, strict=True)],
    )
    torch.testing.assert_close(*ways)
    torch.testing.assert_close(
        *(torch.autograd.grad(torch.cat(way, 1).square().sum(), parameters) for way in ways)
    )


def test_each_term_trains_only_its_own_part_and_targets_are_the_papers():
    class Watching(SAC):
        def loss(self, batch, prediction):
            terms = super().loss(batch, prediction)
            network = self.policy.network
            parts = {
                "value": self._critics,
                "policy": network.actor,
                "entropy_coef": torch.nn.ParameterList([self.log_entropy_coef]),
            }
            for name, term in terms.items():
                for owner, part in parts.items():
                    gradients = torch.autograd.grad(
                        term.mean(), list(part.parameters()), retain_graph=True, allow_unused=True
                    )
                    assert {gradient is not None for gradient in gradients} == {name == owner}

            self.rng.bit_generator.state, state = self.before, self.rng.bit_generator.state
            noise = torch.from_numpy(self.rng.standard_normal((16, 1), np.float32))
            self.rng.bit_generator.state = state
            mean, log_std = network.actor(network.vision(batch.next_observations)).chunk(2, 1)
            actions = (mean + log_std.exp() * noise).tanh()
            log_probs = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform()).log_prob(
                actions
            )
            target = self.learner.targets["critics"]
            inputs = torch.cat([target.vision(batch.next_observations), actions], 1)
            later = torch.min(*(twin(inputs) for twin in target.twins)) - self.entropy_coef * log_probs
            torch.testing.assert_close(
                prediction.targets, batch.rewards + batch.discounts * later[:, 0], rtol=1e-3, atol=1e-3
            )
            return terms

        def _objective(self, batch):
            self.before = self.rng.bit_generator.state
            return super()._objective(batch)

    sac = small_replay(
        "sac", env=toy("boxed", name="Frames"), algorithm=Watching, model={"image_features": 4}
    ).build()
    assert [sac.step()["updates"] for _ in range(2)] == [0, 8]


def test_sac_finds_an_action_inside_uneven_bounds_at_the_entropy_asked_for():
    config = small_replay(
        "sac", env=toy("Target"), model={"hidden": [32, 32]}, entropy_coef=0.1, target_entropy=-1
    )
    run = corral.train(config.replace(lr=0.01, minibatch_size=64, report_steps=400, stop={"steps": 1600}))
    assert np.abs((corral.load_policy(run).act([1.0]) - [2, -30]) / [2, 50]).max() < 0.15
    assert run.metrics()[-1]["entropy"] == pytest.approx(-1, abs=0.3)


def test_an_entropy_that_cannot_be_reached_is_refused():
    with pytest.raises(InputError, match=r"must be below 0\.693"):
        small_replay("sac", target_entropy=1).build()


def test_a_fixed_entropy_coef_stays():
    run = corral.train(small_replay("sac", entropy_coef=0.25, tune_entropy_coef=False, lr=0.1))
    assert run.metrics()[-1]["entropy_coef"] == 0.25


@pytest.mark.parametrize(
    ("actions", "message"), [("box", "has an infinite one"), ("discrete", "SAC needs a Box")]
)
def test_other_actions_are_refused(actions, message):
    with pytest.raises(InputError, match=message):
        small_replay("sac", env=toy("strict", actions=actions)).build()
