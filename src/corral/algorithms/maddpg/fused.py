"""The whole team's update in the fused engine, an agent at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import nn

from corral.algorithms.maddpg import kernel
from corral.algorithms.maddpg.config import MADDPGConfig
from corral.algorithms.maddpg.critics import TeamCritics
from corral.control.envs.teams.spec import Flags, TeamLayout
from corral.control.learn.engine import layer_table
from corral.control.off_policy import Gradient
from corral.control.replay import Transitions
from corral.control.trainee import Trainee


class Moment(NamedTuple):
    """One side of a batch of transitions."""

    observations: Sequence[ndarray]
    """Normalised: each agent's, and then any state's."""
    flags: Flags
    noise: Sequence[ndarray] | None
    """For each agent's fresh action. None where there are no fresh actions."""


class FusedTeam:
    def __init__(
        self,
        config: MADDPGConfig,
        team: TeamLayout,
        actors: Trainee[nn.ModuleList],
        critics: Trainee[TeamCritics],
    ) -> None:
        self._relu = config.model.activation == "relu"
        self._settings = float(config.gumbel_temperature), float(config.output_penalty)
        self._sizes = [np.array(agent.action_codec.sizes, np.int64) for agent in team.agents]
        self._actors, self._critics = actors.arrays(), critics.arrays()
        self._actor_layers = list(map(layer_table, actors.network))
        self._critic_layers = [list(map(layer_table, twin)) for twin in critics.network.twins]  # type: ignore[call-overload]
        self._owners = critics.network.owners.numpy()
        self._columns = [critics.network.columns(agent) for agent in range(len(team.agents))]
        own_actions = critics.network.is_own_action[:, 0].numpy()
        self._action_at = [
            columns.tolist().index(own.argmax())
            for columns, own in zip(self._columns, own_actions, strict=True)
        ]

    def targets(self, batch: Transitions[ndarray], then: Moment, seen: ndarray) -> ndarray:
        """As `MADDPG._targets`."""
        actions = [
            kernel.target_actions(
                self._actors[2], layers, self._relu, then.observations[i], self._choice(then, i)
            )
            for i, layers in enumerate(self._actor_layers)
        ]
        later = [
            [kernel.values(self._critics[2], twin[agent], self._relu, view) for twin in self._critic_layers]
            for agent, view in enumerate(self._views(then, actions, seen))
        ]
        return np.ascontiguousarray(batch.rewards.T + batch.discounts.T * np.min(later, axis=1))

    def gradient(self, batch: Transitions[ndarray], now: Moment, targets: ndarray) -> Gradient:
        actors, critics, present = self._actors[:2], self._critics[:2], now.flags.present.T
        actors[1][:] = critics[1][:] = 0
        shares = np.ascontiguousarray(present / max(present.sum(), 1), np.float32)
        weighted = shares * batch.weights / len(self._critic_layers)
        values, losses = [], []
        for agent, view in enumerate(self._views(now, [batch.actions], now.flags.present[None])):
            twins = [(*critics, twin[agent]) for twin in self._critic_layers]
            values.append(
                [kernel.critic_gradient(t, self._relu, view, targets[agent], weighted[agent]) for t in twins]
            )
            if now.noise is not None:
                actor, rows = (
                    (*actors, self._actor_layers[agent]),
                    (now.observations[agent], view, shares[agent]),
                )
                at, choice = self._action_at[agent], self._choice(now, agent)
                losses.append(
                    kernel.actor_gradient(actor, twins[0], self._relu, rows, at, choice, self._settings)
                )
        by_twin = np.swapaxes(values, 0, 1)
        metrics = {"value_loss": float(np.sum(weighted * (by_twin - targets) ** 2))}
        if losses:
            metrics["policy_loss"], metrics["penalty_loss"] = np.sum(losses, axis=0).tolist()
        metrics |= {"loss": sum(metrics.values()), "q": float(np.sum(shares * by_twin.mean(0)))}
        return metrics, np.abs(by_twin - targets).mean(0).mean(axis=0, where=present)

    def _choice(self, moment: Moment, agent: int) -> tuple[ndarray, ...]:
        assert moment.noise is not None
        return self._sizes[agent], np.ascontiguousarray(moment.flags.legal[agent]), moment.noise[agent]

    def _views(self, moment: Moment, actions: Sequence[ndarray], seen: ndarray) -> list[ndarray]:
        """What each agent's critic reads. See `TeamCritics.forward` and `TeamCritics.columns`."""
        ones = np.ones((len(actions[0]), len(self._columns)), np.float32)
        joint = np.concatenate([*moment.observations, *actions, ones, 0 * ones[:, :1], ones[:, :1]], axis=1)
        rows = np.repeat(joint[None], len(self._columns), axis=0)
        if not seen.all():
            rows[..., :-2] *= np.pad(seen, ((0, 0), (0, 0), (0, 1)), constant_values=True)[..., self._owners]
        return [own.take(columns, axis=1) for own, columns in zip(rows, self._columns, strict=True)]
