"""Judging a team: playing among itself, or on each side against fixed opponents."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from math import isclose
from statistics import fmean
from typing import Any

import numpy as np

from corral.control.envs.base import Episode
from corral.control.envs.make import Maker
from corral.control.envs.teams.spec import choose, sides_of
from corral.control.evaluation import EnvEvaluator, tabulated
from corral.control.networks.base import thread_count
from corral.control.policies.opponents import Match, labels_of, opponent_for
from corral.control.policies.team import TeamPolicy
from corral.core.errors import CorralError, InputError
from corral.core.log import log, rounded
from corral.core.protocols import Outcomes
from corral.functional.intervals import difference_interval
from corral.runtime.hardware import limit_threads
from corral.runtime.seeds import derive_seed

_SAMPLED_EPISODES = 50
_ENDINGS = {"win": 1, "draw": 0, "loss": -1}


class TeamEvaluator(EnvEvaluator):
    def __init__(self, algorithm: Any, make: Maker) -> None:
        super().__init__(algorithm, make)
        config, self._spec = self.config, algorithm.policy.spec
        opponents = config.eval.opponents
        self._opponents = {
            label: opponent_for(own, algorithm.policy, config.model.network)
            for label, own in zip(labels_of(opponents), opponents, strict=True)
        }
        self._sides = sides_of(self._spec.names)
        if opponents and len(self._sides) < 2:
            raise InputError("eval.opponents needs at least two agents.")
        if opponents and (key := next((own.key for own in config.log.info if own.key in _ENDINGS), None)):
            raise InputError(f"With opponents, '{key}' is a metric already. Take it out of log.info.")
        if config.eval.logs.path or config.eval.metric == "success_once":
            key = "eval.logs" if config.eval.logs.path else "eval.metric=success_once"
            raise InputError(f"{key} is for envs of one agent. Leave it out.")
        self._scored = self._agents_of_metric()

    def _agents_of_metric(self) -> list[int]:
        metric = self.config.eval.metric
        if metric in [own.key for own in self.config.log.info]:
            return []
        if metric == "win" and not self._opponents:
            raise InputError("eval.metric=win needs eval.opponents, as in eval.opponents=random.")
        if not metric.startswith("return_"):
            return []
        if self._opponents:
            raise InputError(
                f"Against opponents, the policy takes each side in turn, so eval.metric={metric} would score "
                "them too. Use return, which is then that of its own side, or win."
            )
        return choose(self._spec.names, metric.removeprefix("return_").split("+"), "eval.metric")

    def evaluate(self, episodes: int, seed: int) -> Outcomes:
        return self._outcomes(self._on_evaluation_env(), episodes, seed)

    def point_out_sampling(self, greedy: Outcomes, seed: int) -> None:
        """Agents that learned by sampling may need it, as when two would block each other for good."""
        config, metric = self._on_evaluation_env(), self.config.eval.metric
        if not config.eval.deterministic:
            return
        if self._opponents:
            self._describe_matches()
        episodes = min(len(greedy[metric]), _SAMPLED_EPISODES)
        sampling = config.replace(eval={"deterministic": False})
        sampled = self._outcomes(sampling, episodes, derive_seed(seed, "sampled"))[metric]
        low, _ = difference_interval(sampled, greedy[metric])
        gain = fmean(sampled) - fmean(greedy[metric])
        is_sure = episodes > 1 and (low is None or low > 0)
        if is_sure and gain > 0.1 * abs(fmean(greedy[metric])):
            log.warning(
                f"With sampled actions this team scores {rounded(fmean(sampled))} over {episodes} episodes, "
                f"against {rounded(fmean(greedy[metric]))} with greedy ones. "
                "Consider eval.deterministic=false, and act(deterministic=False)."
            )

    def _describe_matches(self) -> None:
        log.info(f"Played each side with greedy actions, against {', '.join(self._opponents)}.")
        if any(isinstance(opponent, TeamPolicy) for opponent in self._opponents.values()):
            log.info(
                "An opponent that is a run samples its actions. For an even match, eval.deterministic=false."
            )
        if not self._spec.takes_turns:
            log.info(
                "Where players act at once, as in rock-paper-scissors, greedy actions can be exploited. "
                "For a mixed strategy, set eval.deterministic=false, and act(deterministic=False)."
            )

    def _outcomes(self, config: Any, episodes: int, seed: int) -> Outcomes:
        policy = self._algorithm.policy
        with limit_threads(thread_count(config, policy.network, min(episodes, config.eval.num_envs))):
            if self._opponents:
                return self._play_matches(config, episodes, seed)
            outcomes = tabulated(self.play(policy, config, episodes, seed), config.eval.metric)
        if self._scored:
            outcomes[config.eval.metric] = self._returns(outcomes, self._scored).sum(0).tolist()
        return outcomes

    def _play_matches(self, config: Any, episodes: int, seed: int) -> Outcomes:
        pairings = list(product(self._opponents, self._sides))
        results: dict[str, list[float]] = defaultdict(list)
        of_agents = {f"return_{name}" for name in self._spec.names}
        for index, (opponent, side) in enumerate(pairings):
            # Rounded up, since a side or an opponent with fewer games would tilt the score.
            count, own_seed = -(-episodes // len(pairings)), derive_seed(seed, index)
            match = Match(self._algorithm.policy, self._sides[side], self._opponents[opponent], own_seed)
            played = self.play(match, config, count, own_seed, before_step=match.watch)
            games = [(game, sign) for game in played if (sign := self._ending(game, side)) is not None]
            if not games:
                continue
            outcomes = tabulated([game for game, _ in games], config.eval.metric)
            endings = {name: [sign == own for _, sign in games] for name, own in _ENDINGS.items()}
            figures: dict[str, Any] = {
                name: values for name, values in outcomes.items() if name not in of_agents
            }
            figures |= {"return": self._returns(outcomes, self._sides[side]).sum(0), **endings}
            figures |= {f"{name}_as_{side}": flags for name, flags in endings.items()}
            if len(self._opponents) > 1:
                figures |= {f"{name}_as_{side}_against_{opponent}": flags for name, flags in endings.items()}
            for name, values in figures.items():
                results[name] += map(float, values)
        if not results:
            raise CorralError("In no game of the evaluation did the policy's side meet another.")
        return results

    def _ending(self, game: Episode, side: str) -> int | None:
        """The sign of this side's lead in mean return. None if it was absent, or every other side was."""
        means = {}
        for each, agents in self._sides.items():
            names = [name for agent in agents if (name := self._spec.agent_names[agent]) not in game.absent]
            if names:
                means[each] = fmean(game.shares[name] for name in names)
        if side not in means or len(means) == 1:
            return None
        own = means.pop(side)
        best = max(means.values())
        return 0 if isclose(own, best) else 1 if own > best else -1

    def _returns(self, outcomes: Mapping[str, Any], agents: list[int]) -> np.ndarray:
        return np.array([outcomes[f"return_{self._spec.names[agent]}"] for agent in agents])
