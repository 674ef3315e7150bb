import math

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from corral.control.spaces.normalizers import Moments, ObservationNormalizer, RewardScaler
from corral.functional import losses, returns
from corral.functional.distributions import Categorical, Gaussian
from corral.functional.intervals import mean_interval
from corral.fused import layers
from corral.fused import returns as fused_returns

seeds, fractions = st.integers(0, 2**32 - 1), st.floats(0, 1)


def torch_advantages(*arguments):
    return returns.generalized_advantages(*map(torch.from_numpy, arguments[:5]), *arguments[5:]).numpy()


both_advantages = pytest.mark.parametrize(
    "advantages", [torch_advantages, fused_returns.generalized_advantages]
)


def trajectory(seed, length=9):
    rng = np.random.default_rng(seed)
    rewards, values, next_values = rng.standard_normal((3, length, 2), np.float32)
    terminated, truncated = rng.random((2, length, 2)) < 0.15
    ended = terminated | truncated
    next_values[:-1] = np.where(ended[:-1], next_values[:-1], values[1:])
    return rewards, values, next_values, terminated, ended


@both_advantages
@pytest.mark.parametrize("finite_horizon", [False, True])
@given(seed=seeds, gamma=fractions, gae_lambda=fractions)
def test_advantages_are_the_lambda_mixture_of_n_step_returns(
    advantages, finite_horizon, seed, gamma, gae_lambda
):
    rewards, values, next_values, terminated, ended = arrays = trajectory(seed)
    expected = -values.astype(float)
    for start, env in np.ndindex(rewards.shape):
        last = next(t for t in range(start, len(rewards)) if ended[t, env] or t == len(rewards) - 1)
        n_step_returns, weights = [], []
        for end in range(start, last + 1):
            n = end - start + 1
            earned = sum(gamma**k * rewards[start + k, env] for k in range(n))
            n_step_returns.append(earned + (0 if terminated[end, env] else gamma**n * next_values[end, env]))
            weights.append(gae_lambda ** (n - 1) * (1 if end == last or finite_horizon else 1 - gae_lambda))
        expected[start, env] += np.dot(weights, n_step_returns) / (sum(weights) if finite_horizon else 1)
    np.testing.assert_allclose(advantages(*arrays, gamma, gae_lambda, finite_horizon), expected, atol=2e-5)


@both_advantages
@pytest.mark.parametrize("terminal", [True, False])
def test_the_next_episode_leaves_earlier_advantages_alone(advantages, terminal):
    rewards, _, _, terminated, ended = arrays = trajectory(0)
    terminated[4], ended[4] = terminal, True
    before = advantages(*arrays, 0.9, 0.9, False)
    rewards[5:] += 100
    after = advantages(*arrays, 0.9, 0.9, False)
    np.testing.assert_array_equal(before[:5], after[:5])
    assert (after[5:] > before[5:] + 99).all()


def test_the_clipped_surrogate_by_hand():
    log_ratios = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    loss = losses.clipped_surrogate_loss(log_ratios, torch.tensor([2.0, -2, 2, -2, 2]), 0.2, 0.3)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-2.6, 3, -1, 1.6, -2.2])
    assert log_ratios.grad.tolist() == pytest.approx([0, 3, -1, 0, -2.2])


def test_the_value_loss_by_hand():
    values, old, targets = torch.tensor([[3.0, -2, 0.5], [0, 0, 0], [4, 4, 4]])
    assert losses.value_loss(values, old, targets, None).tolist() == [1, 36, 12.25]
    assert losses.value_loss(values, old, targets, 1.0).tolist() == [9, 36, 12.25]


@given(seeds)
def test_the_kl_estimate_is_unbiased_and_never_negative(seed):
    p, q = np.random.default_rng(seed).dirichlet(np.ones(5), 2)
    estimates = losses.approximate_kl(torch.from_numpy(np.log(p / q))).numpy()
    assert (estimates >= 0).all()
    assert q @ estimates == pytest.approx(stats.entropy(q, p))


@given(seeds, st.lists(st.integers(1, 5), min_size=1, max_size=3))
def test_masked_categoricals_match_scipy(seed, sizes):
    rng = np.random.default_rng(seed)
    logits = [rng.normal(size=size) for size in sizes]
    masks = [rng.permutation(size) < rng.integers(1, size + 1) for size in sizes]
    probs = [np.exp(row) * mask / (np.exp(row) @ mask) for row, mask in zip(logits, masks, strict=True)]
    action = [rng.choice(len(p), p=p) for p in probs]
    flat_logits, flat_masks = (torch.from_numpy(np.concatenate(parts))[None] for parts in (logits, masks))
    distribution = Categorical(flat_logits, sizes, flat_masks)
    expected = math.prod(p[a] for p, a in zip(probs, action, strict=True))
    assert distribution.log_prob(torch.tensor([action])).exp().item() == pytest.approx(expected)
    assert distribution.entropy().item() == pytest.approx(sum(map(stats.entropy, probs)))
    assert distribution.mode()[0].tolist() == [p.argmax() for p in probs]


def test_categorical_samples_follow_the_probabilities():
    noise = torch.from_numpy(np.random.default_rng(0).gumbel(size=(40_000, 3)))
    samples = Categorical(torch.tensor([0.1, 0.3, 0.6]).log().expand(40_000, 3), [3]).sample(noise)
    assert (samples[:, 0].long().bincount() / 40_000).tolist() == pytest.approx([0.1, 0.3, 0.6], abs=0.01)


@given(st.floats(-3, 3), st.floats(-1, 1))
def test_a_clipped_gaussian_matches_scipy_and_sums_to_one(mean, log_std):
    def cell(value):
        return torch.tensor([[value]], dtype=torch.float64)

    def probability(action):
        return gaussian.clipped_log_prob(cell(action), cell(-1), cell(2)).exp().item()

    gaussian, normal = Gaussian(cell(mean), cell(log_std)), stats.norm(mean, math.exp(log_std))
    assert gaussian.log_prob(cell(0.3)).item() == pytest.approx(normal.logpdf(0.3))
    assert gaussian.entropy().item() == pytest.approx(normal.entropy())
    assert [probability(-1), probability(2), probability(3)] == pytest.approx(
        [normal.cdf(-1), normal.sf(2), 0]
    )
    assert probability(-1) + integrate.quad(probability, -1, 2)[0] + probability(2) == pytest.approx(1)


def test_the_fused_tanh_is_accurate_to_float32():
    inputs = np.float32([*np.linspace(-12, 12, 4001), 1e-20, 1e30, -np.inf])
    tanh = numba.njit(lambda x: layers.tanh(x))
    np.testing.assert_allclose([tanh(x) for x in inputs], np.tanh(inputs.astype(float)), rtol=5e-7)
    assert math.isnan(tanh(np.float32("nan")))


@given(seeds, st.lists(st.integers(0, 20), min_size=1, max_size=5))
def test_moments_do_not_depend_on_the_batching(seed, cuts):
    rows = np.random.default_rng(seed).normal(1e4, 3, (20, 2))
    moments = Moments((2,))
    for batch in np.split(rows, sorted(cuts)):
        moments.update(batch)
    np.testing.assert_allclose([moments.mean, moments.variance], [rows.mean(0), rows.var(0)])


def test_observations_are_standardised_and_clipped():
    normalizer = ObservationNormalizer(2)
    normalizer.update(np.float32([[1, 4.75], [5, 5.25]]))
    np.testing.assert_allclose(normalizer(np.float32([[7, 5], [-99, 9]])), [[2, 0], [-10, 10]])


def test_rewards_are_scaled_by_their_discounted_sums_within_episodes():
    rewards, ended = np.array([[2.0], [2], [0], [4]]), np.array([[False], [True], [False], [False]])
    valid = np.array([[True], [True], [False], [True]])
    scaled = RewardScaler(gamma=0.5).update_and_scale(rewards, ended, valid)
    np.testing.assert_allclose(scaled, rewards / math.sqrt((2**2 + 3**2 + 4**2) / 3))


def test_intervals_match_scipy():
    values = [3.0, 9.5, 4, 7, 1]
    assert mean_interval(values) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))
    for wins in (0, 7, 20):
        expected = stats.binomtest(wins, 20).proportion_ci(method="wilson")
        assert mean_interval([1.0] * wins + [0.0] * (20 - wins)) == pytest.approx(tuple(expected))
    assert mean_interval([3.0]) == (None, None)
