"""MADDPG (Lowe et al. 2017), and with twin critics and delayed actors, MATD3 (Ackermann et al. 2019)."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from corral.algorithms.maddpg.config import MADDPGConfig
from corral.algorithms.maddpg.critics import TeamCritics, joint
from corral.algorithms.maddpg.fused import FusedTeam, Moment
from corral.algorithms.maddpg.roles import assign_roles
from corral.control.collect.episodes import EpisodeStatistics
from corral.control.envs import Maker, Step
from corral.control.envs.teams.make import make_teams
from corral.control.envs.teams.parallel import TeamEnvs
from corral.control.envs.teams.spec import Flags, choose
from corral.control.learn.engine import control_device
from corral.control.networks.ensembles import run_together
from corral.control.networks.mlp import given
from corral.control.networks.vision import Vision
from corral.control.off_policy import Gradient, OffPolicy
from corral.control.policies.base import AgentPolicy, checked_actions
from corral.control.policies.preprocessor import Reader
from corral.control.policies.team import TeamPolicy
from corral.control.replay import Transitions
from corral.control.trainee import Trainee
from corral.core.errors import InputError
from corral.core.log import log
from corral.core.protocols import Metrics, Outcomes, State
from corral.functional.distributions import Categorical

_TARGET_NOISE_DEVIATIONS = 2.5  # TD3 clips noise of 0.2 at 0.5.


class Batch(NamedTuple):
    """An entry for each agent in each transition that it took part in."""

    agents: Tensor
    """Indices into the env's `possible_agents`."""
    rewards: Tensor
    weights: Tensor


class Prediction(NamedTuple):
    """The last two are None in an update that `actor_delay` leaves to the critics."""

    values: Tensor
    """[critics, entries]: of the joint action that was taken."""
    targets: Tensor
    policy_values: Tensor | None
    """With the agent's own action chosen afresh. The gradient reaches only its actor."""
    output_squares: Tensor | None
    """The mean square of that actor's outputs."""


class MADDPG(OffPolicy):
    config_class = MADDPGConfig
    config: MADDPGConfig
    policy: TeamPolicy

    def loss(self, batch: Batch, prediction: Prediction) -> Mapping[str, Tensor] | Tensor:
        """Named terms, whose means are summed and logged. Override this to change what MADDPG optimises."""
        terms = {"value": batch.weights * (prediction.values - prediction.targets).square()}
        if prediction.policy_values is None or prediction.output_squares is None:
            return terms
        penalty = self.config.output_penalty * prediction.output_squares
        return {**terms, "policy": -prediction.policy_values, "penalty": penalty}

    _built_in_loss = loss

    def _maker(self) -> Maker:
        return partial(make_teams, with_state=self.config.critic_input == "state")

    def _build(self, envs: TeamEnvs) -> None:
        config, self._team = self.config, envs.layout
        agents, (leaders, local) = self._team.agents, assign_roles(envs.layout, config)
        self._names = [agent.name for agent in agents]
        self._check_settings()
        self._episodes = EpisodeStatistics(list(map(str, self._names)))
        built = {leader: AgentPolicy.for_envs(agents[leader], config) for leader in dict.fromkeys(leaders)}
        self._members = [built[leader] for leader in leaders]
        self.policy = TeamPolicy(dict(zip(self._names, self._members, strict=True)))
        device = control_device(config, self.policy.network)
        log.info(f"Agents: {', '.join(map(str, self._names))}")
        self._readers = [member.reader for member in self._members]
        visions = [member.network.vision for member in self._members]
        if state := self._team.state:
            self._readers.append(Reader(state.space, config.normalize_observations, lambda: device))
            visions.append(Vision(state, config.model))
        self._widths = [agent.action_codec.outputs for agent in agents]
        shapes = [
            (agent.action_codec.sizes, agent.action_codec.outputs, not agent.mask_source) for agent in agents
        ]
        self._alike = [[i for i, own in enumerate(shapes) if own == shape] for shape in dict.fromkeys(shapes)]
        """The agents whose actions are of one shape."""
        self._action_width = sum(self._widths)
        critics = TeamCritics(visions, self._widths, leaders, local, config.model, 1 + config.twin_critics)
        actors = nn.ModuleList(member.network.to(device).actor for member in self._members)
        self._critics = Trainee(critics.to(device), config.max_grad_norm, config.engine != "torch")
        self._actors = Trainee(actors, config.max_grad_norm, config.engine != "torch")
        self._trainees = {"critics": self._critics, "actors": self._actors}
        self._choose_engine(envs, critics)

    @torch.no_grad()
    def _explore(self, observations: ndarray, masks: ndarray, is_warm_up: bool) -> tuple[ndarray, Any]:
        """The buffer stores a choice as one-hot, and a Box action between -1 and 1."""
        outputs = self._outputs(
            self._actors.network, self._critics.network.features(self._read(observations))
        )
        legal, stored, actions = self._team.flags(masks).legal, [], []
        for member, own, allowed in zip(self._members, outputs, legal, strict=True):
            checked_actions(own.cpu().numpy())
            noise = self._tensor(member.actions.noise(self.rng, len(own)))
            if member.actions.sizes:
                choices = Categorical(
                    own * (not is_warm_up), member.actions.sizes, given(self._tensor(allowed))
                )
                rows = choices.sample(noise)
                stored.append(choices.one_hot(rows))
            else:
                # erf makes normal noise uniform.
                rows = (
                    (noise / math.sqrt(2)).erf()
                    if is_warm_up
                    else (own.tanh() + self.noise * noise).clamp(-1, 1)
                )
                stored.append(rows)
            actions.append(member.actions.to_env(rows.cpu().numpy()))
        return torch.cat(stored, 1).cpu().numpy(), self._team.to_envs(actions, masks)

    def _torch_gradient(self, arrays: Transitions[ndarray]) -> Gradient:
        count, flags = len(self._members), self._team.flags(arrays.masks)
        rewards, targets = self._tensor(arrays.rewards).T, self._targets(arrays)
        seen = None if flags.present.all() else self._tensor(flags.present)[None]
        features = self._critics.network.features(self._read(arrays.observations))
        taken = joint(features, self._tensor(arrays.actions).split(self._widths, 1))
        values = self._critics.network(taken.expand(count, -1, -1), seen)

        agents, rows = map(self._tensor, flags.present.T.nonzero())

        def entries(table: Tensor) -> Tensor:
            return table.flatten(-2) if seen is None else table[..., agents, rows]

        prediction = Prediction(entries(values), entries(targets), None, None)
        if self._is_actors_turn():
            features = [own.detach() for own in features]
            outputs = self._outputs(self._actors.network, features)
            fresh = joint(features, self._actions(outputs, flags, self._noise(len(taken), 0)))
            own_fresh = torch.where(self._critics.network.is_own_action, fresh, taken.detach())
            prediction = prediction._replace(
                policy_values=entries(self._critics.frozen(own_fresh, seen, only_first=True)[0]),
                output_squares=entries(torch.stack([own.square().mean(1) for own in outputs])),
            )
        batch = Batch(agents, entries(rewards), self._tensor(arrays.weights)[rows])
        metrics = self._backward(self.loss(batch, prediction), q=prediction.values)
        errors = (values.detach() - targets).abs().mean(0).cpu().numpy()
        return metrics, errors.mean(axis=0, where=flags.present.T)

    @torch.no_grad()
    def _targets(self, arrays: Transitions[ndarray]) -> Tensor:
        """[agents, batch]"""
        critics, flags = self._critics.target, self._team.flags(arrays.next_masks)
        seen, noise = _seen_in_targets(flags), self._noise(len(arrays.weights), self.config.target_noise)
        features = critics.features(self._read(arrays.next_observations))
        actions = self._actions(self._outputs(self._actors.target, features), flags, noise)
        rows = joint(features, actions).expand(len(seen), -1, -1)
        later = critics(rows, None if seen.all() else self._tensor(seen)).amin(0)
        return self._tensor(arrays.rewards).T + self._tensor(arrays.discounts).T * later

    def _read(self, observations: ndarray) -> list[Tensor]:
        parts = zip(self._readers, self._team.split(observations), strict=True)
        return [reader.read(np.ascontiguousarray(own)) for reader, own in parts]

    def _outputs(self, actors: nn.ModuleList, features: Sequence[Tensor]) -> list[Tensor]:
        return run_together(list(actors), features[: len(actors)])

    def _noise(self, rows: int, deviation: float) -> list[ndarray]:
        """What each agent adds to its logits, or to its Box action, in an update."""
        limit, codecs = _TARGET_NOISE_DEVIATIONS, [member.actions for member in self._members]
        draws = [(codec, codec.noise(self.rng, rows)) for codec in codecs]
        return [own if codec.sizes else deviation * own.clip(-limit, limit) for codec, own in draws]

    def _actions(self, outputs: Sequence[Tensor], flags: Flags, noise: Sequence[ndarray]) -> list[Tensor]:
        """As critics read them, with a gradient: a one-hot sample of each choice, or a Box action."""
        actions: dict[int, Tensor] = {}
        for alike in self._alike:
            codec, own = self._members[alike[0]].actions, torch.cat([outputs[agent] for agent in alike])
            draws = self._tensor(np.concatenate([noise[agent] for agent in alike]))
            if codec.sizes:
                legal = self._tensor(np.concatenate([flags.legal[agent] for agent in alike]))
                choices = Categorical(own, codec.sizes, given(legal))
                together = choices.relaxed_sample(draws, self.config.gumbel_temperature)
            else:
                together = (own.tanh() + draws).clamp(-1, 1)
            actions |= zip(alike, together.chunk(len(alike)), strict=True)
        return [actions[agent] for agent in range(len(outputs))]

    def _prepare_kernels(self) -> None:
        self._fused = FusedTeam(self.config, self._team, self._actors, self._critics)

    def _fused_gradient(self, batch: Transitions[ndarray]) -> Gradient:
        def moment(observations: ndarray, masks: ndarray, deviation: float | None) -> Moment:
            parts = zip(self._readers, self._team.split(observations), strict=True)
            noise = None if deviation is None else self._noise(len(masks), deviation)
            inputs = [reader.normalize(np.ascontiguousarray(own)) for reader, own in parts]
            return Moment(inputs, self._team.flags(masks), noise)

        then = moment(batch.next_observations, batch.next_masks, self.config.target_noise)
        now = moment(batch.observations, batch.masks, 0 if self._is_actors_turn() else None)
        return self._fused.gradient(
            batch, now, self._fused.targets(batch, then, _seen_in_targets(then.flags))
        )

    def _prepared(self, batch: Transitions[ndarray]) -> Transitions[ndarray]:
        """A team's rows are read an agent at a time."""
        return batch

    def _is_actors_turn(self) -> bool:
        return self._is_probing or (self.updates + 1) % self.config.actor_delay == 0

    def _apply(self) -> float:
        norm = self._critics.step(self.critic_lr)
        if self._is_actors_turn():
            norm = math.hypot(norm, self._actors.step(self.lr))
            self._critics.move_target(self.config.tau)
            self._actors.move_target(self.config.tau)
        return norm

    def _is_last(self, step: Step) -> ndarray:
        """A sum of rewards stops for everybody where anybody leaves."""
        return (step.terminated | self._team.flags(step.next_masks).cut_off).any(axis=1)

    def _learn_statistics(self, observations: ndarray, masks: ndarray, valid: ndarray) -> None:
        present = [*self._team.flags(masks).present.T, valid]
        for reader, own, is_present in zip(
            self._readers, self._team.split(observations), present, strict=False
        ):
            reader.learn_from(own, valid & is_present)

    def _follow_schedules(self) -> None:
        super()._follow_schedules()
        self.critic_lr = self.config.scheduled(self.config.critic_lr, self.steps)
        self.noise = self.config.scheduled(self.config.noise, self.steps)

    def _settings(self) -> Metrics:
        for member in self._members:
            member.network.noise.fill_(self.noise)  # The policy samples as training last did.
        has_boxes = not all(member.actions.sizes for member in self._members)
        return {**super()._settings(), "critic_lr": self.critic_lr} | (
            {"noise": self.noise} if has_boxes else {}
        )

    def _check_settings(self) -> None:
        self._scored_agents()
        kinds = {bool(agent.action_codec.sizes) for agent in self._team.agents}
        for key, needs_choices in (("noise", False), ("target_noise", False), ("gumbel_temperature", True)):
            if needs_choices not in kinds and self.config.changed_keys(key):
                kind = "discrete" if needs_choices else "Box"
                raise InputError(f"{key} is for {kind} actions, and no agent of this env has any.")

    def _scored_agents(self) -> list[int]:
        _, _, words = self.config.eval.metric.partition("return_")
        return choose(self._names, words.split("+"), "eval.metric") if words else []

    def evaluate(self, episodes: int, seed: int) -> Outcomes:
        outcomes = dict(super().evaluate(episodes, seed))
        if chosen := [outcomes[f"return_{self._names[agent]}"] for agent in self._scored_agents()]:
            outcomes[self.config.eval.metric] = np.sum(chosen, axis=0).tolist()
        return outcomes

    def state_dict(self) -> State:
        state = super().state_dict()
        normalizers = [reader.normalizer for reader in self._readers[len(self._members) :]]
        return {**state, "state_normalizers": [each.state_dict() for each in normalizers if each]}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        for saved in state["state_normalizers"]:
            assert self._readers[-1].normalizer
            self._readers[-1].normalizer.load_state_dict(saved)


def _seen_in_targets(flags: Flags) -> ndarray:
    """[agents, batch, agents]. Agents that met a time limit are seen only in each other's targets."""
    return flags.present | (flags.cut_off & flags.cut_off.T[:, :, None])
