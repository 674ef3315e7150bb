"""MADDPG (Lowe et al. 2017), and with twin critics and delayed actors, MATD3 (Ackermann et al. 2019)."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from corral.algorithms.maddpg.config import MADDPGConfig
from corral.algorithms.maddpg.critics import TeamCritics, joint, seen_in_targets
from corral.algorithms.maddpg.kernel import MADDPGKernel
from corral.algorithms.maddpg.policy import MADDPGPolicy
from corral.algorithms.maddpg.roles import assign_roles
from corral.control.batches import Transitions
from corral.control.collect.transitions import TransitionCollector
from corral.control.envs.teams.make import make_team_envs
from corral.control.envs.teams.spec import TeamMasks, TeamSpec
from corral.control.envs.training import make_envs
from corral.control.learn.learner import Learner, Objective
from corral.control.networks.base import masks_or_none
from corral.control.networks.ensembles import run_together
from corral.control.networks.vision import Vision
from corral.control.replay.buffer import ReplayBuffer
from corral.control.spaces.actions import checked_actions
from corral.control.team_evaluation import TeamEvaluator
from corral.core.errors import InputError
from corral.core.protocols import Metrics, State
from corral.functional.arrays import like, on_host
from corral.functional.distributions import Categorical
from corral.runtime.algorithm import Algorithm
from corral.runtime.updates import LossTerms


class TeamBatch(NamedTuple):
    """An entry for each agent in each transition that it took part in."""

    agents: Tensor
    """Indices into the env's `possible_agents`."""
    rewards: Tensor
    weights: Tensor


class MADDPGPrediction(NamedTuple):
    """The last two are None in an update that `actor_delay` leaves to the critics."""

    values: Tensor
    """[critics, entries]: of the joint action that was taken."""
    targets: Tensor
    policy_values: Tensor | None
    """With the agent's own action chosen afresh. The gradient reaches only its actor."""
    output_squares: Tensor | None
    """The mean square of that actor's outputs."""


class MADDPG(Algorithm):
    config_class = MADDPGConfig
    config: MADDPGConfig
    policy: MADDPGPolicy

    def __init__(self, config: MADDPGConfig) -> None:
        super().__init__(config)
        self._follow_schedules()
        make = partial(make_team_envs, with_state=config.critic_input == "state")
        self.envs = make_envs(config, make)
        self._team: TeamSpec = self.envs.spec
        roles = assign_roles(self._team, config)
        self._check_settings()
        self.policy = MADDPGPolicy.for_envs(self._team, config, roles.leaders)
        networks = [agent.network for agent in self.policy.agents.values()]
        visions = [network.vision for network in networks]
        if self._team.state:
            visions.append(Vision(self._team.state, config.model))
        twins = 2 if config.twin_critics else 1
        self._critics = TeamCritics(
            visions, self._team.action_widths, roles, config.model.for_critics(), twins
        )
        self._actors = nn.ModuleList(network.actor for network in networks)
        self.replay = ReplayBuffer(self.envs, config)
        self.learner = Learner(
            self,
            self._objective,
            {"critics": self._critics, "actors": self._actors},
            targets=["critics", "actors"],
            target_every=config.actor_delay,
            delays={"actors": config.actor_delay},
            kernel=MADDPGKernel,
        )
        self._frozen_critics = self.learner.frozen("critics")
        self.collector = TransitionCollector(self, self.envs, self.replay, self._explore)
        self.evaluator = TeamEvaluator(self, make)

    def step(self) -> Metrics:
        """Act and learn in turns, for `report_steps` steps."""
        with self.learner.training(self.config.minibatch_size):
            for _ in self.collector.rounds():
                self._follow_schedules()
                updates = self.collector.collect()
                self.learner.fit_replay(self.replay, updates, {"critics": self.critic_lr, "actors": self.lr})
        scheduled = {"lr": self.lr, "critic_lr": self.critic_lr}
        for agent in self.policy.agents.values():
            agent.network.noise.fill_(self.noise)  # The policy samples as training last did.
            if not agent.actions.sizes:
                scheduled["noise"] = self.noise
        return {**self.collector.metrics(), **self.learner.replay_metrics(), **scheduled}

    def loss(self, batch: TeamBatch, prediction: MADDPGPrediction) -> LossTerms:
        """Named terms, whose means are summed and logged. Override this to change what MADDPG optimises."""
        terms = {"value": batch.weights * (prediction.values - prediction.targets).square()}
        if prediction.policy_values is None or prediction.output_squares is None:
            return terms
        penalty = self.config.output_penalty * prediction.output_squares
        return {**terms, "policy": -prediction.policy_values, "penalty": penalty}

    _built_in_loss = loss

    def _objective(self, batch: Transitions[Tensor]) -> Objective:
        masks = self._team.split_masks(on_host(batch.masks))
        targets = self._targets(batch)
        seen = None if masks.present.all() else like(targets, masks.present)[None]
        features = self._critics.features(batch.observations)
        taken = joint(features, batch.actions.split(self._team.action_widths, 1))
        values = self._critics(taken.expand(len(self._actors), -1, -1), seen)
        agents, rows = (like(targets, indices) for indices in masks.present.T.nonzero())

        def entries(table: Tensor) -> Tensor:
            """From [..., agents, batch], the entries of the agents that were present."""
            return table.flatten(-2) if seen is None else table[..., agents, rows]

        prediction = MADDPGPrediction(entries(values), entries(targets), None, None)
        if self.learner.is_due("actors"):
            features = [own.detach() for own in features]
            outputs = run_together(list(self._actors), features)
            fresh = joint(features, self._actions(outputs, masks, self.policy.noise(self.rng, len(taken), 0)))
            own_fresh = torch.where(self._critics.is_own_action, fresh, taken.detach())
            prediction = prediction._replace(
                policy_values=entries(self._frozen_critics(own_fresh, seen, only_first=True)[0]),
                output_squares=entries(torch.stack([own.square().mean(1) for own in outputs])),
            )
        terms = self.loss(TeamBatch(agents, entries(batch.rewards.T), batch.weights[rows]), prediction)
        errors = on_host((values.detach() - targets).abs().mean(0)).mean(axis=0, where=masks.present.T)
        return Objective(terms, {"q": prediction.values}, errors)

    @torch.no_grad()
    def _targets(self, batch: Transitions[Tensor]) -> Tensor:
        """[agents, batch]"""
        critics, actors = self.learner.targets["critics"], self.learner.targets["actors"]
        masks = self._team.split_masks(on_host(batch.next_masks))
        seen = seen_in_targets(masks)
        noise = self.policy.noise(self.rng, len(batch.weights), self.config.target_noise)
        features = critics.features(batch.next_observations)
        actions = self._actions(run_together(list(actors), features), masks, noise)
        rows = joint(features, actions).expand(len(seen), -1, -1)
        next_values = critics(rows, None if seen.all() else like(rows, seen)).amin(0)
        return batch.rewards.T + batch.discounts.T * next_values

    def _actions(self, outputs: Sequence[Tensor], masks: TeamMasks, noise: Sequence[ndarray]) -> list[Tensor]:
        """As critics read them, with a gradient: a one-hot sample of each choice, or a Box action."""
        alike = defaultdict(list)  # Agents whose actions are of one shape are sampled as one batch.
        for index, agent in enumerate(self._team.agents):
            is_unmasked = not agent.mask_source
            alike[agent.action_codec.sizes, agent.action_codec.outputs, is_unmasked].append(index)
        actions: dict[int, Tensor] = {}
        for (sizes, _, _), agents in alike.items():
            own = torch.cat([outputs[agent] for agent in agents])
            draws = like(own, np.concatenate([noise[agent] for agent in agents]))
            if sizes:
                legal = like(own, np.concatenate([masks.legal[agent] for agent in agents]))
                choices = Categorical(own, sizes, masks_or_none(legal))
                together = choices.relaxed_sample(draws, self.config.gumbel_temperature)
            else:
                together = (own.tanh() + draws).clamp(-1, 1)
            actions |= zip(agents, together.chunk(len(agents)), strict=True)
        return [actions[agent] for agent in range(len(outputs))]

    def _explore(self, observations: Any, masks: ndarray, is_warm_up: bool) -> ndarray:
        """Sampled choices, and Box actions with Gaussian noise. Both are uniform in the warm-up."""
        outputs, legal = self.learner.actor.outputs(observations), self._team.split_masks(masks).legal
        actions = []
        for agent, own, own_masks in zip(self._team.agents, outputs, legal, strict=True):
            codec = agent.action_codec
            checked_actions(own)
            if is_warm_up:
                rows = codec.uniform(self.rng, own_masks)
            elif codec.choices:
                scores = own + codec.noise(self.rng, len(own))
                rows = codec.choices.best(np.where(own_masks, scores, -np.inf) if own_masks.size else scores)
            else:
                rows = (np.tanh(own) + self.noise * codec.noise(self.rng, len(own))).clip(-1, 1)
            actions.append(codec.choices.one_hot(rows) if codec.choices else rows)
        return np.concatenate(actions, axis=1)

    def _follow_schedules(self) -> None:
        self.lr = self.config.scheduled(self.config.lr, self.steps)
        self.critic_lr = self.config.scheduled(self.config.critic_lr, self.steps)
        self.noise = self.config.scheduled(self.config.noise, self.steps)

    def _check_settings(self) -> None:
        if self._team.takes_turns:
            raise InputError(
                "The env's agents take turns, and MADDPG needs them to act at once. Use ppo or, if the env "
                "changes only at the end of each cycle, set its metadata['is_parallelizable']."
            )
        kinds = {"discrete" if agent.action_codec.sizes else "Box" for agent in self._team.agents}
        for key, kind in {"noise": "Box", "target_noise": "Box", "gumbel_temperature": "discrete"}.items():
            if kind not in kinds and self.config.changed_keys(key):
                raise InputError(f"{key} is for {kind} actions, and no agent of this env has any.")

    def state_dict(self) -> State:
        """Adds the normaliser of the env's state. Only critics read that, so the policy leaves it out."""
        state, last = super().state_dict(), self.policy.preprocessor.parts[-1].normalizer
        return {**state, "state_normalizers": [last.state_dict()] if self._team.state and last else []}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._load_state_normalizer(state["state_normalizers"])

    def take_from_init(self, training: Callable[[], State]) -> None:
        super().take_from_init(training)
        self._load_state_normalizer(training().get("state_normalizers", []))

    def _load_state_normalizer(self, saved: list[State]) -> None:
        normalizer = self.policy.preprocessor.parts[-1].normalizer
        if self._team.state and normalizer and saved and saved[0]["mean"].shape == normalizer.mean.shape:
            normalizer.load_state_dict(saved[0])
