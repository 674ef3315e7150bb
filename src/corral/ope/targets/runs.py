"""A trained policy as a target."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from corral.control.offline import fitting
from corral.control.offline.policy import OfflinePolicy
from corral.control.policies.base import ControlPolicy
from corral.control.spaces import log_values
from corral.control.spaces.actions import BoxActions
from corral.core import references, registry
from corral.core.errors import InputError, expanded
from corral.core.log import log
from corral.data.logs import Logs
from corral.functional.distributions import Categorical, Distribution, Gaussian
from corral.ope.targets.base import (
    NO_DENSITY,
    SAMPLED_ACTIONS,
    Choices,
    Mode,
    Target,
    Unavailable,
    chunks_by_width,
    logarithm,
)
from corral.ope.targets.tables import TableTarget
from corral.runtime.storage.policies import find_policy, warn_of_another_network
from corral.runtime.storage.run import PathLike, trusts_code


def run_target(name: str, policy: ControlPolicy[Any], mode: Mode, logs: Logs) -> Target:
    refuse_unfit_mode(policy, mode)
    fitting.require_roles(logs, name, "--column ")
    if policy.mask_source not in (None, "observation") and not logs.masks.shape[1]:
        raise InputError(f"{name} obeys action masks. Name their column with --column action_mask=NAME.")
    if not isinstance(policy, OfflinePolicy):
        observations = fitting.observation_values(logs, policy.observation_space, name)
        return RunTarget(name, policy, observations, mode, logs)
    if not policy.columns:
        return RunTarget(name, policy, policy.values_in(logs, name), mode, logs)
    if not policy.actions.box and len(policy.actions.sizes) == 1:
        return NamedRunTarget(name, policy, mode, logs)
    target = RunTarget(name, policy.coded(), policy.values_in(logs, name), mode, logs)
    if box := policy.actions.box:
        # The bounds are only the extremes of its logs, unless actions pile up there.
        target.is_unclipped |= np.isclose(target.actions, [[box.low], [box.high]]).sum(1).max() <= 1
        target.notes.clear()
    return target


class NamedRunTarget(TableTarget):
    """A policy whose actions came from logs. These logs may have others."""

    def __init__(self, name: str, policy: OfflinePolicy, mode: Mode, logs: Logs) -> None:
        super().__init__(name, logs, are_known_as_discrete=True)
        self._policy, self.mode, self._observations = policy.coded(), mode, policy.values_in(logs, name)
        (count,), width = policy.actions.sizes, logs.masks.shape[1]
        if width not in (0, count):
            logs.refuse(0, "action_mask", f"it has {width} entries, and {name} has {count} actions.")
        self._own = self._places(policy.action_names or range(count))

    def _table(self, states: slice) -> ndarray:
        batch = log_values.to_batch(self._policy.observation_space, self._observations[states])
        masks = self._logs.masks[states]
        given = masks if masks.shape[1] else None
        distribution, legal = self._policy.distribution(batch, mask=given, starts=None)
        table = np.zeros((len(masks), self.sizes[0]))
        table[:, self._own] = _in_mode(distribution, legal, self.mode)
        return table


class RunTarget(Target):
    def __init__(
        self, name: str, policy: ControlPolicy[Any], observations: ndarray, mode: Mode, logs: Logs
    ) -> None:
        super().__init__(name, logs, mode)
        self._policy, self._observations, codec = policy, observations, policy.actions
        self.has_densities = bool(codec.box)
        self.sizes = () if self.has_densities else codec.sizes
        fitting.check_actions(logs, codec, name)
        assert logs.actions is not None
        self.actions, self.is_unclipped = logs.actions, False
        if codec.choices and not codec.box:
            self.actions = codec.choices.from_env(logs.actions).astype(int)
        elif isinstance(codec, BoxActions) and (
            count := fitting.is_outside(codec, logs.actions).any(1).sum()
        ):
            self.actions, self.is_unclipped = self._clipped(logs.actions), True
            self.notes.append(
                f"{count:,} actions lie outside {policy.action_space}. They are taken as samples that were "
                "logged before they were clipped, as RLlib's are."
            )

    def log_probs(self) -> ndarray:
        if self.has_densities and self.mode.epsilon is not None:
            raise Unavailable(f"{NO_DENSITY} For the policy as it samples, give --target-mode stochastic.")
        return np.concatenate([self._log_probs(rows) for rows in self._whole_episodes()])

    def choices(self, states: slice, rng: np.random.Generator) -> Choices:
        if self._policy.is_recurrent:
            raise Unavailable("a recurrent policy's value depends on its memory, which FQE does not see.")
        codec = self._policy.actions
        if codec.box and codec.choices:
            raise Unavailable("FQE takes no action that has both discrete and continuous parts.")
        distribution, legal = self._distribution(states)
        if len(self.sizes) == 1:
            return Choices.from_table(_in_mode(distribution, legal, self.mode), rng)
        # The actions are too many to list, so sample them. With an epsilon, the greedy one has 1 - epsilon.
        epsilon, count = self.mode.epsilon, states.stop - states.start
        sampled = distribution if epsilon is None or not self.sizes else uniform_over(legal, self.sizes)
        draws = [] if epsilon == 0 else [codec.noise(rng, count) for _ in range(SAMPLED_ACTIONS)]
        device = distribution.mode().device if sampled is distribution else "cpu"
        rows = [_to_numpy(sampled.sample(torch.as_tensor(noise, device=device))) for noise in draws]
        weights = [(epsilon or 1) / SAMPLED_ACTIONS] * len(rows)
        if epsilon is not None:
            rows, weights = [_to_numpy(distribution.mode()), *rows], [1 - epsilon, *weights]
        box = codec.box
        actions = [box.to_env(row).reshape(count, -1) if box else row.astype(np.int32) for row in rows]
        return Choices(np.stack(actions, 1), np.tile(np.array(weights, np.float32), (count, 1)))

    def _log_probs(self, rows: slice) -> ndarray:
        assert self._logs.actions is not None
        if self.is_unclipped:
            return self._unclipped_log_probs(rows, self._logs.actions[rows])
        if (epsilon := self.mode.epsilon) is None:
            observations, settings = self._inputs(rows)
            taken = log_values.to_batch(self._policy.action_space, self._clipped(self._logs.actions[rows]))
            return self._policy.log_prob(observations, taken, **settings)
        distribution, legal = self._distribution(rows)
        actions = self.actions[rows]
        is_best = (_to_numpy(distribution.mode()) == actions).all(1)
        is_legal = np.take_along_axis(legal, actions + np.cumsum((0, *self.sizes[:-1])), 1).all(1)
        parts = np.split(legal, np.cumsum(self.sizes[:-1], dtype=int), 1)
        legal_count = math.prod(part.sum(1, dtype=float) for part in parts)
        return logarithm((1 - epsilon) * is_best + epsilon * is_legal / legal_count)

    def _unclipped_log_probs(self, rows: slice, actions: ndarray) -> ndarray:
        """The logs give the density of a sample before clipping, so the target must give that too."""
        codec, (distribution, _) = self._policy.actions, self._distribution(rows)
        assert isinstance(codec, BoxActions)
        if not isinstance(distribution, Gaussian):  # A squashed sample never needs clipping.
            observations, settings = self._inputs(rows)
            return self._policy.log_prob(observations, actions, **settings)
        samples = torch.from_numpy((actions - codec.center) / codec.scale)
        gaussian = Gaussian(distribution.mean.cpu(), distribution.log_std.cpu())
        return _to_numpy(gaussian.log_prob(samples)) - np.log(codec.scale).sum()

    def _clipped(self, actions: ndarray) -> ndarray:
        if box := self._policy.actions.box:
            actions, is_box = actions.astype(np.float64), log_values.box_columns(self._policy.action_space)
            actions[:, is_box] = actions[:, is_box].clip(box.low, box.high)
        return actions

    def _inputs(self, states: slice) -> tuple[Any, dict[str, Any]]:
        masks = self._logs.masks[states]
        starts = self._logs.episodes.t[states] == 0 if self._policy.is_recurrent else None
        batch = log_values.to_batch(self._policy.observation_space, self._observations[states])
        return batch, {"mask": masks if masks.shape[1] else None, "starts": starts}

    def _distribution(self, states: slice) -> tuple[Distribution, ndarray]:
        observations, settings = self._inputs(states)
        distribution, masks = self._policy.distribution(observations, **settings)
        return distribution, masks if masks.shape[1] else np.ones((len(masks), sum(self.sizes)), bool)

    def _whole_episodes(self) -> Iterator[slice]:
        """Chunks of rows. For a recurrent policy, each begins at the start of an episode."""
        count, firsts = len(self.actions), self._logs.episodes.firsts
        parts = chunks_by_width(count, self._observations.shape[1])
        if not self._policy.is_recurrent:
            return parts
        episodes = np.searchsorted(firsts, [part.start for part in parts], "right") - 1
        starts = np.unique(firsts[episodes]).tolist()
        return map(slice, starts, [*starts[1:], count])


def load_built_in(run: PathLike, checkpoint: PathLike, trust_code: bool) -> ControlPolicy[Any]:
    """The only code of a run's own that this imports is its network."""
    found = find_policy(expanded(run), checkpoint)
    kind = found.manifest.policy
    if kind not in registry.POLICIES:
        raise InputError(
            f"{run} holds a policy of the kind {kind}, which is not built in, and ope imports no other. "
            "If you trust it, give assess the policy that corral.load_policy(run, trust_code=True) returns."
        )
    registry.require_extra_of(kind)
    policy_class = references.resolve(registry.POLICIES[kind], "policy")
    _require_single_agent_class(policy_class)
    state = found.read("policy")
    if network := state["model"]["network"]:
        if not trusts_code(run, trust_code):
            raise InputError(
                f"The network of {run} is {network}, and loading it runs that code. "
                "If you trust it, leave out --no-trust-code, or trust_code=False."
            )
        log.info(f"{run} names code, which will be imported: {network}. --no-trust-code refuses that.")
        warn_of_another_network(found, network)
    return policy_class.from_state(state, trust_code=trust_code)


def require_single_agent(policy: Any) -> ControlPolicy[Any]:
    _require_single_agent_class(type(policy))
    return policy


def _require_single_agent_class(policy_class: type) -> None:
    if not issubclass(policy_class, ControlPolicy):
        raise InputError(
            "A policy here is one agent's: a control run, uniform, a scikit-learn estimator, or a function "
            f"as in file.py:name. It cannot be a {policy_class.__name__}."
        )


def refuse_unfit_mode(policy: ControlPolicy[Any], mode: Mode) -> None:
    if mode.name.startswith("epsilon") and policy.actions.box:
        raise InputError(f"{mode.name} needs discrete actions, not {policy.action_space}. Use stochastic.")


def uniform_over(legal: ndarray, sizes: tuple[int, ...]) -> Categorical:
    return Categorical(torch.zeros(legal.shape), sizes, torch.as_tensor(legal))


def _to_numpy(actions: torch.Tensor) -> ndarray:
    return actions.detach().cpu().numpy()


def _in_mode(distribution: Distribution, legal: ndarray, mode: Mode) -> ndarray:
    """[states, actions] probabilities of one discrete choice."""
    assert isinstance(distribution, Categorical)
    table, best = _to_numpy(distribution.log_probs[:, 0].exp()), _to_numpy(distribution.mode())[:, 0]
    return mode.apply(table, best.astype(int), legal if legal.shape[1] else np.ones(table.shape, bool))
