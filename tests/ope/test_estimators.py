import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ope_problems import CLIFF_START, PROBLEMS, cliff_policy, cliff_walk
from scipy import stats

import corral
from corral.data.logs import Episodes
from corral.ope.estimators import Sample, Weights, doubly_robust

WEIGHTED = ["is", "pdis", "wis", "wpdis"]
# Ratios of 2, 1/2 and 3 in the first episode, and 1/2 in the second.
TWO_EPISODES = {
    "episode": ["a", "a", "a", "b"],
    "reward": [1, 2, 4, 10],
    "action_prob": [0.25, 0.5, 0.25, 0.5],
    "new": [0.5, 0.25, 0.75, 0.25],
}


def by_column(logs, **options):
    return corral.assess(logs, target_column="new", **options)


def values(result):
    return {name: estimate.value for name, estimate in result.estimates.items()}


def random_sample(lengths, seed, gamma=0.9):
    rng, count = np.random.default_rng(seed), len(lengths)
    episodes = Episodes(np.array(lengths), np.ones(count, bool), np.ones(count, bool), np.arange(count))
    rewards, ratios, q, v = rng.standard_normal((4, sum(lengths)))
    ratios[rng.random(len(ratios)) < 0.1] = -np.inf
    return Sample(episodes, rewards, gamma, 100), ratios, q, v


def padded(sample, column, fill):
    table = np.full((len(sample), sample.episodes.lengths.max()), fill, float)
    table[sample.episodes.by_row(np.arange(len(sample))), sample.episodes.t] = column
    return table


def test_a_case_worked_by_hand():
    result = by_column(TWO_EPISODES, gamma=0.5)
    assert values(result) == pytest.approx(
        {
            "is": (3 * 3 + 0.5 * 10) / 2,
            "pdis": (2 * 1 + 1 * 1 + 3 * 1 + 0.5 * 10) / 2,
            "wis": (3 * 3 + 0.5 * 10) / 3.5,
            "wpdis": (2 * 1 + 0.5 * 10) / 2.5 + 1 * 1 / 1.5 + 3 * 1 / 3.5,
        },
        rel=1e-14,
    )
    assert (result.behavior_value, result.ess, result.mean_weight) == pytest.approx(
        (6.5, 3.5**2 / 9.25, 1.75)
    )
    assert result.estimates["is"].difference.value == pytest.approx(0.5)
    assert values(by_column(TWO_EPISODES, gamma=0.5, horizon=2))["is"] == pytest.approx(
        (1 * 2 + 0.5 * 10) / 2
    )


@given(st.lists(st.integers(1, 6), min_size=1, max_size=8), st.integers(0, 999))
def test_doubly_robust_estimates_are_the_papers(lengths, seed):
    sample, ratios, q, v = random_sample(lengths, seed)
    weights = Weights(sample, ratios)
    after = np.exp(padded(sample, ratios, 0)).cumprod(1)
    before = np.concatenate([np.ones((len(lengths), 1)), after[:, :-1]], 1)
    r, q_table, v_table = (
        padded(sample, column, 0) * 0.9 ** np.arange(max(lengths)) for column in (sample.rewards, q, v)
    )
    shares = [own / np.maximum(own.sum(0), 1e-300) for own in (after, before)]
    expected = [
        np.sum(after * (r - q_table) + before * v_table) / len(lengths),
        np.sum(shares[0] * (r - q_table) + shares[1] * v_table),
    ]
    assert [own.value for own in doubly_robust(sample, weights, q, v)] == pytest.approx(expected, abs=1e-9)
    without_model = [own.value for own in doubly_robust(sample, weights, 0 * q, 0 * v)]
    assert without_model == [
        weights.per_decision(sample.rewards).value,
        weights.weighted_per_decision(sample.rewards).value,
    ]


@given(st.lists(st.integers(1, 6), min_size=2, max_size=8), st.integers(0, 999))
def test_an_influence_is_the_gradient_in_an_episodes_own_weight(lengths, seed):
    sample, ratios, _, _ = random_sample(lengths, seed)
    weights, rewards = (
        np.exp(padded(sample, ratios, 0)).cumprod(1),
        padded(sample, sample.discounts * sample.rewards, 0),
    )

    def wpdis(counts):
        return np.sum(counts @ (weights * rewards) / np.maximum(counts @ weights, 1e-300))

    slopes = [(wpdis(1 + nudge) - wpdis(1 - nudge)) / 2e-5 for nudge in 1e-5 * np.eye(len(lengths))]
    assert Weights(sample, ratios).weighted_per_decision(sample.rewards).influences == pytest.approx(
        slopes, abs=1e-6
    )


def test_the_logged_policys_interval_is_students():
    rewards = np.linspace(-1, 3, 40)
    result = by_column({"reward": rewards, "action_prob": [0.5] * 40, "new": [0.5] * 40})
    assert (result.behavior_low, result.behavior_high) == pytest.approx(
        stats.ttest_1samp(rewards, 0).confidence_interval()
    )
    assert (result.verdict, result.warnings) == ("cannot tell", [])


@pytest.mark.parametrize("new", [0.999, 1e-3])
def test_a_thousand_steps_give_finite_weights(new):
    rewards = np.repeat([1.0, 3.0], 1000)
    result = by_column(
        {"episode": rewards, "reward": rewards, "action_prob": [0.1] * 2000, "new": [new] * 2000}, gamma=1
    )
    assert np.isfinite([(own.value, own.low, own.high) for own in result.estimates.values()]).all()
    assert (values(result)["wis"], values(result)["wpdis"], result.ess) == pytest.approx((2000, 2000, 2))


def test_self_normalised_estimates_follow_the_target_on_uneven_lengths():
    """Each step pays 1, and the logged policy goes on or stops by a coin."""
    lengths = np.repeat([1, 2, 3, 3], [4, 2, 1, 1])
    goes_on = np.concatenate([np.arange(n) < n - 1 for n in lengths])
    goes_on[-1] = True
    logs = {
        "episode": np.repeat(np.arange(8), lengths),
        "reward": np.ones(14),
        "action_prob": np.full(14, 0.5),
    }
    for chance in (0.1, 0.9):
        result = by_column({**logs, "new": np.where(goes_on, chance, 1 - chance)}, gamma=1)
        assert values(result) == pytest.approx(dict.fromkeys(WEIGHTED, 1 + chance + chance**2))


def test_a_cluster_counts_once_however_often_it_repeats():
    logs = pl.DataFrame(PROBLEMS["repeat-users"]().log(0)).with_columns(new=0.25)
    once, repeated = (by_column(own).estimates["is"] for own in (logs, pl.concat([logs] * 9)))
    assert (repeated.low, repeated.high) == pytest.approx((once.low, once.high), rel=1e-3)
    unclustered = by_column(pl.concat([logs] * 9).drop("cluster")).estimates["is"]
    assert unclustered.high - unclustered.low < (once.high - once.low) / 3


@pytest.mark.parametrize("name", PROBLEMS)
def test_an_interval_seldom_misses_without_a_warning(name):
    problem = PROBLEMS[name]()
    results = [
        corral.assess(problem.log(seed), problem.target, horizon=problem.horizon, estimators=WEIGHTED)
        for seed in range(60)
    ]
    trusted = [result for result in results if not result.warnings]
    for estimator in WEIGHTED:
        assert (
            sum(
                not own.estimates[estimator].low <= problem.truth <= own.estimates[estimator].high
                for own in trusted
            )
            <= 6
        )
    assert len(trusted) >= 54 if name in ("maze", "repeat-users") else len(trusted) <= 6


@pytest.mark.parametrize(
    ("new", "verdict", "warning"),
    [
        ([0.2, 0.8], "better", None),
        ([0.8, 0.2], "worse", None),
        ([0.1, 0.5], "cannot tell", "The mean weight is 0.6"),
        ([0.9, 1.0], "cannot tell", "The mean weight is 1.9"),
    ],
)
def test_verdicts(new, verdict, warning):
    result = by_column({"reward": [0, 1] * 200, "action_prob": [0.5] * 400, "new": new * 200})
    assert result.verdict == verdict
    assert result.warnings[0].startswith(warning) if warning else not result.warnings
    assert any("disagree" in own for own in result.warnings) == (new == [0.9, 1.0] or new == [0.1, 0.5])


def test_few_rewards_and_no_weight_draw_warnings():
    logs = {"reward": [1] * 3 + [0] * 997, "action_prob": [0.5] * 1000}
    assert (
        by_column({**logs, "new": [0.5] * 1000})
        .warnings[0]
        .startswith("Only 3 of 1,000 rows carry any reward")
    )
    nothing = by_column({**logs, "new": [0] * 1000})
    assert (nothing.ess, nothing.verdict, "wis" in nothing.unavailable) == (0, "cannot tell", True)


def test_cut_off_episodes_are_counted_and_left_out():
    logs = {**TWO_EPISODES, "terminated": [False] * 4}
    result = by_column(logs, gamma=0.5)
    assert (result.episodes, result.cut_off_episodes, result.verdict) == (1, 1, "cannot tell")
    assert (values(result)["is"], result.estimates["is"].low, result.behavior_low) == (
        pytest.approx(9),
        None,
        None,
    )
    assert "1 of 2 episodes were cut off" in result.warnings[0]
    assert by_column(logs, horizon=1).episodes == 2
    assert values(by_column(logs, assume_ended=True)) == values(by_column(TWO_EPISODES))
    assert by_column(logs, horizon=4).unavailable["is"] == "no episode ends or reaches the horizon."


def test_the_cliff_walks_exact_values_are_the_published_ones():
    exact = [cliff_walk().value(cliff_policy(epsilon), 3000, CLIFF_START) for epsilon in (0, 0.2, 0.5, 0.8)]
    assert exact == pytest.approx([-2.4977, -6.1867, -15.8786, -42.2604], abs=1e-4)
