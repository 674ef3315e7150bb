import numpy as np
import pytest
import torch
from ope_problems import CLIFF_START, PROBLEMS, cliff_policy, cliff_walk

import corral
from corral.data.logs import read_logs
from corral.ope.fqe import fit
from corral.ope.fqe.inputs import fqe_problem
from corral.ope.fqe.linear import Design, NormalEquations, RidgeSolution, _damped
from corral.ope.fqe.network import FeatureNetwork
from corral.ope.targets.base import Choices
from corral.ope.targets.candidates import load


def problem_for(table, policy, horizon):
    logs = read_logs(table, {})
    return fqe_problem(
        logs, load(policy, None, "best", True).bind(None, logs), 0.9, horizon, np.random.default_rng(0)
    )


def constant(episodes, length, **columns):
    rows = episodes * length
    steps = {"episode": np.arange(rows) // length, "obs": np.zeros(rows), "action": np.arange(rows) % 2}
    return {**steps, "reward": np.ones(rows), "action_prob": np.full(rows, 0.5), **columns}


@pytest.mark.parametrize(("epsilon", "horizon"), [(0.2, None), (0.5, None), (0.8, 1000)])
def test_the_cliff_walk(epsilon, horizon):
    world, target = cliff_walk(), cliff_policy(epsilon)
    result = corral.assess(
        world.log(cliff_policy(0.5), 1000, 0, CLIFF_START), target.__getitem__, horizon=horizon
    )
    exact = pytest.approx(world.value(target, result.horizon, CLIFF_START), rel=0.03, abs=0.3)
    assert result.estimates["dm"].value == exact and result.estimates["wdr"].value == exact
    assert all(curve["converged"] and len(curve["losses"]) > 1 for curve in result.fqe)


@pytest.mark.parametrize(("horizon", "steps"), [(None, 5), (3, 3), (1, 1), (50, 5)])
def test_nothing_is_bootstrapped_past_the_horizon_or_a_time_limit(horizon, steps):
    result = corral.assess(constant(10, 5), "uniform", gamma=0.9, horizon=horizon)
    assert [own.value for own in result.estimates.values()] == pytest.approx(
        [10 * (1 - 0.9**steps)] * 7, rel=1e-4
    )


def test_cut_off_episodes_feed_fqe_alone():
    logs = constant(10, 5, terminated=np.zeros(50, bool))
    result = corral.assess(logs, "uniform", gamma=0.9, horizon=200)
    assert result.estimates.keys() == {"dm"} and result.estimates["dm"].value == pytest.approx(10, rel=1e-3)
    assert (result.cut_off_episodes, result.estimates["dm"].low, result.verdict) == (10, None, "cannot tell")


def test_without_probabilities_the_interval_still_holds_the_error_of_the_fit():
    """Every start is the same, so all of the error is the fit's: that of a mean of 400 unit normals."""
    rewards = np.random.default_rng(0).standard_normal(800) + np.arange(800) % 2
    logs = constant(800, 1, reward=rewards)
    del logs["action_prob"]
    result = corral.assess(logs, lambda observations: np.tile([0, 1], (len(observations), 1)))
    dm = result.estimates["dm"]
    assert dm.value == pytest.approx(rewards[1::2].mean(), abs=0.01)
    assert dm.high - dm.low == pytest.approx(2 * 1.96 / 400**0.5, rel=0.15)
    assert result.verdict == "better" and "no action_prob" in result.unavailable["wdr"]


def test_a_rows_influence_is_the_gradient_in_its_weight():
    maze = PROBLEMS["maze"]()
    problem = problem_for(maze.log(0), maze.target, 6)
    network, rows = FeatureNetwork(problem), (problem.steps_left > 0).nonzero()[0]
    design, start = Design.of(network, problem, rows), network.expected(problem, problem.starts).mean(0)
    influences = RidgeSolution(NormalEquations([design]), 0.01, problem).influences(start, [design])
    for row in (0, 5, int(np.argmin(design.is_continued)), int(np.argmax(np.abs(influences)))):
        values = []
        for weight in (1.01, 0.99):
            roots = np.where(np.arange(len(rows)) == row, weight**0.5, 1)
            features, next_features, rewards = (
                design.features * roots[:, None],
                design.next_features * roots[:, None],
                design.rewards * roots,
            )
            values.append(
                start
                @ RidgeSolution(
                    NormalEquations([Design(features, next_features, rewards, *design[3:])]), 0.01, problem
                ).weights[-1]
            )
        assert influences[row] == pytest.approx((values[0] - values[1]) / 0.02, rel=1e-2, abs=1e-6)


def test_a_clusters_q_does_not_depend_on_its_own_rewards():
    shop = PROBLEMS["repeat-users"]()
    logs, estimates = {name: column[:300] for name, column in shop.log(0).items()}, []
    is_own = logs["cluster"] == 3
    for bonus in (0, 50):
        problem = problem_for({**logs, "reward": logs["reward"] + bonus * is_own}, shop.target, 1)
        estimates.append(fit.CrossFit(problem, np.random.default_rng(0)).values(np.arange(300))[0])
    assert np.array_equal(estimates[0][is_own], estimates[1][is_own]) and not np.allclose(*estimates)


def test_a_fit_that_is_stopped_early_or_guesses_draws_a_warning(monkeypatch):
    monkeypatch.setattr(fit, "MAX_ROUNDS", 2)
    state = torch.get_rng_state()
    warnings = " ".join(corral.assess(constant(40, 2), "uniform:4").warnings)
    assert "FQE has not converged" in warnings and "nothing like 50% of the target's actions" in warnings
    assert torch.equal(state, torch.get_rng_state())


def test_many_actions_are_sampled_without_bias():
    rng = np.random.default_rng(0)
    chances, worths = rng.dirichlet(np.ones(200)), rng.random(200)
    actions, weights = Choices.from_table(np.tile(chances, (4000, 1)), rng)
    assert (weights * worths[actions[..., 0]]).sum(1).mean() == pytest.approx(chances @ worths, abs=0.005)


def test_only_growing_modes_are_damped():
    basis = np.random.default_rng(0).standard_normal((4, 4))
    modes = np.array([[0.5, 0, 0, 0], [0, 0.9, 0, 0], [0, 0, 0, -1.8], [0, 0, 1.8, 0]])
    damped = _damped(basis @ modes @ np.linalg.inv(basis), 0.9, 0.91)
    np.testing.assert_allclose(np.linalg.inv(basis) @ damped @ basis, modes * [1, 1, 0.25, 0.25], atol=1e-9)


@pytest.mark.parametrize("explores", [False, True])
@pytest.mark.parametrize("kind", ["names", "numbers"])
def test_fqe_alone_warns_where_a_rule_never_tried_the_targets_action(kind, explores):
    rng = np.random.default_rng(0)
    ages = rng.random(1500)
    actions = (ages < 0.5) ^ (explores & (rng.random(1500) < 0.1))
    observations = ages if kind == "numbers" else np.where(ages < 0.5, "new", "old").tolist()
    logs = {"obs": observations, "action": actions, "reward": rng.random(1500) < 0.2 + 0.4 * actions}
    result = corral.assess(logs, lambda batch: np.tile([0, 1], (len(batch), 1)))
    assert any("never try" in warning for warning in result.warnings) != explores
    assert result.verdict == ("better" if explores else "cannot tell")


def test_a_function_may_name_numbered_actions_as_text():
    logs = {"action": ["101", "205"] * 50, "reward": [1, 0] * 50, "action_prob": [0.5] * 100}
    assert corral.assess(logs, lambda batch: [{"101": 1}] * len(batch)).estimates[
        "wis"
    ].value == pytest.approx(1)
    with pytest.raises(corral.InputError, match="the logs have only 101, 205"):
        corral.assess(logs, lambda batch: [{"other": 1}] * len(batch))
