"""The policy of an actor-critic algorithm."""

from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import Space
from numpy import ndarray

from corral.control.actions import BoxActions, DiscreteActions, action_codec
from corral.control.config import ModelConfig
from corral.control.envs.base import MASK_KEY
from corral.control.networks import ActorCritic
from corral.control.normalizers import ObservationNormalizer
from corral.control.observations import ObservationCodec
from corral.control.spaces import layout, space_from_state, space_to_state
from corral.core import references
from corral.core.errors import Diverged, InputError
from corral.core.log import warn_once
from corral.core.protocols import State
from corral.functional.distributions import Distribution, Gaussian


class ActorCriticPolicy:
    """Raw observations in, actions inside the env's space out."""

    kind: ClassVar[str] = "actor_critic"

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        model: ModelConfig,
        *,
        normalize_observations: bool,
        mask_source: str | None,
        log_std: float = 0.0,
    ) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self._observations = ObservationCodec(observation_space)
        self._actions = action_codec(action_space)
        self._model = model
        self._mask_source = mask_source
        self.normalizer = ObservationNormalizer(self._observations.size) if normalize_observations else None
        self.network = ActorCritic(self._observations.size, self._actions, model, log_std)

    def act(
        self,
        observation: Any,
        *,
        deterministic: bool = True,
        mask: Any = None,
        rng: np.random.Generator | None = None,
    ) -> Any:
        """The action for one observation, or the actions for a batch as a vector env lays it out.

        `mask` marks the legal actions, unless the observation holds it. `rng` seeds a sampled action.
        """
        observations, masks, many = self._inputs(observation, mask)
        actions = self.act_flat(observations, masks, None if deterministic else np.random.default_rng(rng))
        return actions if many else self._actions.split(actions)[0]

    @torch.no_grad()
    def log_prob(self, observation: Any, action: Any, *, mask: Any = None) -> Any:
        """The log-probability that a sampled action reaches the env as `action`, for one or for a batch.

        In a Box this is a density in the env's units, and at a bound the mass of the tail clipped to it.
        """
        observations, masks, many = self._inputs(observation, mask)
        if np.size(action) != len(observations) * self._actions.width:
            raise InputError(f"Give one action of {self.action_space} for each observation.")
        distribution, codec = self._distribution(observations, masks), self._actions
        if isinstance(codec, BoxActions):
            assert isinstance(distribution, Gaussian)
            log_probs = _box_log_probs(distribution, codec, action)
        else:
            rows = codec.from_env(action)
            inside = ((rows >= 0) & (rows < codec.sizes) & (rows % 1 == 0)).all(axis=1)
            known = torch.as_tensor(np.where(inside[:, None], rows, 0), device=self.network.log_std.device)
            log_probs = np.where(inside, distribution.log_prob(known).cpu().numpy(), -np.inf)
        return log_probs.astype(np.float64) if many else float(log_probs[0])

    @torch.no_grad()
    def act_flat(self, observations: ndarray, masks: ndarray, rng: np.random.Generator | None) -> ndarray:
        """Actions for flattened observations, sampled if there is an `rng`."""
        distribution = self._distribution(observations, masks)
        if rng is None:
            rows = distribution.mode()
        else:
            noise = self._actions.noise(rng, len(observations))
            rows = distribution.sample(torch.as_tensor(noise, device=self.network.log_std.device))
        return self._actions.to_env(checked_actions(rows.cpu().numpy()))

    def normalize(self, observations: ndarray) -> ndarray:
        return self.normalizer(observations) if self.normalizer else observations

    def state_dict(self) -> State:
        network = self._model.network and references.to_text(self._model.network)
        shape = {name: getattr(self._model, name) for name in ModelConfig.model_fields}
        return {
            "observation_space": space_to_state(self.observation_space),
            "action_space": space_to_state(self.action_space),
            "model": {**shape, "network": network},
            "mask_source": self._mask_source,
            "normalizer": self.normalizer.state_dict() if self.normalizer else None,
            "weights": {name: weight.clone() for name, weight in self.network.state_dict().items()},
        }

    def load_state_dict(self, state: State) -> None:
        observation_space = space_from_state(state["observation_space"])
        if layout(observation_space) == layout(self.observation_space):
            observation_space = self.observation_space
        pairs = {
            "the observation space": (observation_space, self.observation_space),
            "the action space": (space_from_state(state["action_space"]), self.action_space),
            "model.hidden": (list(state["model"]["hidden"]), list(self._model.hidden)),
            "model.activation": (state["model"]["activation"], self._model.activation),
            "model.kwargs": (state["model"]["kwargs"], self._model.kwargs),
            "model.network": (_name(state["model"]["network"]), _name(self._model.network)),
            "normalize_observations": (state["normalizer"] is not None, self.normalizer is not None),
        }
        for name, (saved, wanted) in pairs.items():
            if saved != wanted:
                raise InputError(f"The saved policy does not fit: {name} was {saved}, and here is {wanted}.")
        try:
            self.network.load_state_dict(state["weights"])
        except RuntimeError as error:
            raise InputError(f"The saved weights do not fit model.network. {error}") from error
        if self.normalizer:
            self.normalizer.load_state_dict(state["normalizer"])

    @classmethod
    def from_state(cls, state: State, *, trust_code: bool, network: Any = None) -> Self:
        saved_network = state["model"]["network"]
        if saved_network and not (network or trust_code):
            raise InputError(
                f"This policy's network is {saved_network}, and loading it runs that code. "
                "Pass trust_code=True if you trust it, or pass the class itself as network=."
            )
        state = {**state, "model": {**state["model"], "network": network or saved_network}}
        with torch.random.fork_rng(devices=[]):  # Loading must not move the caller's random stream.
            policy = cls(
                space_from_state(state["observation_space"]),
                space_from_state(state["action_space"]),
                ModelConfig(**state["model"]),
                normalize_observations=state["normalizer"] is not None,
                mask_source=state["mask_source"],
            )
        policy.load_state_dict(state)
        return policy

    def _distribution(self, observations: ndarray, masks: ndarray) -> Distribution:
        device = self.network.log_std.device
        inputs = torch.as_tensor(self.normalize(observations), device=device)
        return self.network.distribution(inputs, torch.as_tensor(masks, device=device))

    def _inputs(self, observation: Any, mask: Any) -> tuple[ndarray, ndarray, bool]:
        batch, many = self._observations.batched(observation)
        observations = self._observations.flatten_batch(batch)
        if not np.isfinite(observations).all():
            raise InputError("The observation holds NaN or infinity.")
        if mask is None and self._mask_source == "observation":
            mask = observation[MASK_KEY]
        if mask is None:
            if self._mask_source:
                warn_once("This policy was trained with action masks. Without mask=, it may act illegally.")
            return observations, np.ones((len(observations), 0), bool), many
        if not isinstance(self._actions, DiscreteActions):
            raise InputError(f"A mask needs discrete actions, not {self.action_space}.")
        masks = self._actions.flatten_masks(mask if many else [mask])
        if len(masks) != len(observations) or not self._actions.has_legal_action(masks).all():
            raise InputError("Give one mask for each observation, with at least one legal action in each.")
        return observations, masks, many


def _name(network: Any) -> str | None:
    return network and references.name_of(network)


def checked_actions(rows: ndarray) -> ndarray:
    """Stops a NaN before the env would take the blame for it."""
    if np.count_nonzero(np.isfinite(rows)) < rows.size:
        raise Diverged("The policy's network produced NaN or infinity: training diverged. Try a lower lr.")
    return rows


def _box_log_probs(distribution: Gaussian, codec: BoxActions, action: Any) -> ndarray:
    center, scale, low, high = map(torch.from_numpy, (codec.center, codec.scale, codec.low, codec.high))
    in_env_units = Gaussian(
        center + scale * distribution.mean.cpu(), distribution.log_std.cpu() + scale.log()
    )
    # Through the space's own type, so that a bound written as a decimal is still on the bound.
    rows = np.asarray(action, codec.space.dtype).reshape(-1, codec.width).astype(np.float64)
    return in_env_units.clipped_log_prob(torch.from_numpy(rows), low, high).numpy()
