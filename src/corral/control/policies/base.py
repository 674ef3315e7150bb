"""The policies of control algorithms, which differ only in their networks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import torch
from gymnasium import Space
from numpy import ndarray
from torch import Tensor

from corral.control.config import (
    ActorCriticConfig,
    ControlConfig,
    ModelConfig,
    QNetworkConfig,
    ReluModelConfig,
    WideModelConfig,
)
from corral.control.envs.base import MASK_KEY, Envs
from corral.control.envs.teams.spec import Agent
from corral.control.export import onnx
from corral.control.networks.mlp import ActorCritic, NoisyActor, PolicyNetwork, QNetwork, SquashedActor
from corral.control.policies.normalizers import ObservationNormalizer
from corral.control.policies.preprocessor import Reader
from corral.control.spaces.actions import BoxActions, DiscreteActions, action_codec
from corral.control.spaces.storage import layout, space_from_state, space_to_state
from corral.core import references
from corral.core.errors import Diverged, InputError
from corral.core.log import warn_once
from corral.core.protocols import State
from corral.functional.distributions import Distribution, Gaussian, SquashedGaussian

Network = TypeVar("Network", bound=PolicyNetwork)


class ControlPolicy(Generic[Network]):
    """Raw observations in, actions inside the env's space out."""

    kind: ClassVar[str]
    _network_class: ClassVar[Callable[..., Any]]
    _model_class: ClassVar[type[ModelConfig]]

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        model: ModelConfig,
        *,
        normalize_observations: bool,
        mask_source: str | None,
    ) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.reader = Reader(observation_space, normalize_observations, lambda: self.network.device)
        self.actions = action_codec(action_space)
        self._model = model
        self.mask_source = mask_source
        # With dropout or batch statistics, an update would not see the policy that acted.
        self.network: Network = type(self)._network_class(self.reader.codec, self.actions, model).eval()
        self._memory: ndarray | None = None

    @classmethod
    def for_envs(cls, envs: Envs | Agent, config: ControlConfig) -> Self:
        return cls(
            envs.observation_codec.space,
            envs.action_codec.space,
            config.model,
            normalize_observations=config.normalize_observations,
            mask_source=envs.mask_source,
        )

    @property
    def normalizer(self) -> ObservationNormalizer | None:
        return self.reader.normalizer

    @property
    def is_recurrent(self) -> bool:
        return self.network.memory.width > 0

    def reset(self, ended: Any = None) -> None:
        """Forget the episode so far: in every env, or in those of a batch that `ended` marks."""
        if ended is None or self._memory is None:
            self._memory = None
        elif np.size(ended) == len(self._memory):
            self._memory[np.ravel(ended).astype(bool)] = 0
        else:
            raise InputError(f"reset() takes a flag for each of the {len(self._memory)} envs, or nothing.")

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
        A recurrent policy remembers what it has seen, until `reset`.
        """
        observations, masks, many = self._flatten(observation, mask)
        memory = self.blank_memory(len(observations)) if self._memory is None else self._memory
        if len(memory) != len(observations):
            raise InputError(
                f"This policy remembers {len(memory)} envs, and was given {len(observations)} observations. "
                "Call reset() first."
            )
        sampling = None if deterministic else np.random.default_rng(rng)
        actions, memory = self.act_flat(observations, masks, memory, sampling)
        self._memory = memory if self.is_recurrent else None
        return actions if many else self.actions.split(actions)[0]

    @torch.no_grad()
    def log_prob(self, observation: Any, action: Any, *, mask: Any = None, starts: Any = None) -> Any:
        """The log-probability that a sampled action reaches the env as `action`, for one or for a batch.

        In a Box this is a density in the env's units, and at a bound the mass of the tail clipped to it.
        A recurrent policy takes a batch of steps in their order, where `starts` marks each episode's first.
        """
        observations, masks, many = self._flatten(observation, mask)
        if np.size(action) != len(observations) * self.actions.width:
            raise InputError(f"Give one action of {self.action_space} for each observation.")
        distribution = self._along(observations, masks, starts)
        codec = self.actions
        if isinstance(codec, BoxActions):
            log_probs = _box_log_probs(distribution, codec, action)
        else:
            assert not isinstance(distribution, SquashedGaussian)
            rows = codec.from_env(action)
            inside = ((rows >= 0) & (rows < codec.sizes) & (rows % 1 == 0)).all(axis=1)
            known = self._tensor(np.where(inside[:, None], rows, 0))
            log_probs = np.where(inside, distribution.log_prob(known).cpu().numpy(), -np.inf)
        return log_probs.astype(np.float64) if many else float(log_probs[0])

    @torch.no_grad()
    def distribution(self, observations: Any, *, mask: Any, starts: Any) -> tuple[Distribution, ndarray]:
        """What `log_prob` reads, for a batch, and the masks that it obeys."""
        rows, masks, _ = self._flatten(observations, mask)
        return self._along(rows, masks, starts), masks

    @torch.no_grad()
    def act_flat(
        self, observations: ndarray, masks: ndarray, memory: ndarray, rng: np.random.Generator | None
    ) -> tuple[ndarray, ndarray]:
        """Actions for flattened observations, sampled if there is an `rng`, and the next memory."""
        distribution, next_memory = self._distribution(observations, masks, memory)
        if rng is None:
            rows = distribution.mode()
        else:
            rows = distribution.sample(self._tensor(self.actions.noise(rng, len(observations))))
        return self.actions.to_env(checked_actions(rows.cpu().numpy())), next_memory.cpu().numpy()

    def export(self, path: Path, *, merge_lora: bool) -> None:
        onnx.export(self, path, merge_lora)

    def blank_memory(self, count: int) -> ndarray:
        return np.zeros((count, self.network.memory.width), np.float32)

    def state_dict(self) -> State:
        network = self._model.network and references.to_text(self._model.network)
        shape = {name: getattr(self._model, name) for name in self._model_class.model_fields}
        return {
            "observation_space": space_to_state(self.observation_space),
            "action_space": space_to_state(self.action_space),
            "model": {**shape, "network": network},
            "mask_source": self.mask_source,
            "normalizer": self.normalizer.state_dict() if self.normalizer else None,
            "weights": {name: weight.clone() for name, weight in self.network.state_dict().items()},
        }

    def load_state_dict(self, state: State) -> None:
        observation_space = space_from_state(state["observation_space"])
        if layout(observation_space) == layout(self.observation_space):
            observation_space = self.observation_space
        saved_model, own_model = map(self._architecture, (self._model_class(**state["model"]), self._model))
        pairs = {
            "the observation space": (observation_space, self.observation_space),
            "the action space": (space_from_state(state["action_space"]), self.action_space),
            **{f"model.{key}": (saved_model[key], own_model[key]) for key in own_model},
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
                cls._model_class(**state["model"]),
                normalize_observations=state["normalizer"] is not None,
                mask_source=state["mask_source"],
            )
        policy.load_state_dict(state)
        return policy

    @classmethod
    def _architecture(cls, model: ModelConfig) -> dict[str, Any]:
        """The keys that weights depend on, as a user writes them."""
        keys = model.model_dump(
            mode="json", include=set(cls._model_class.model_fields) - {"network", "log_std"}
        )
        return {**keys, "network": model.network and references.name_of(model.network)}

    def _tensor(self, array: ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.network.device)

    def _distribution(
        self, observations: ndarray, masks: ndarray, memory: ndarray, follows: Tensor | None = None
    ) -> tuple[Distribution, Tensor]:
        inputs = self.reader.read(observations)
        features, next_memory = self.network.features(inputs, self._tensor(memory), follows)
        return self.network.distribution(features, self._tensor(masks)), next_memory

    def _along(self, observations: ndarray, masks: ndarray, starts: Any) -> Distribution:
        follows = None
        if self.is_recurrent:
            if starts is None or np.size(starts) != len(observations) or not np.ravel(starts)[0]:
                raise InputError(
                    "A recurrent policy's probabilities depend on the episode so far. Give its steps in "
                    "order from the first, with starts=[True, False, ...]."
                )
            follows = self._tensor(~np.ravel(starts).astype(bool))
        return self._distribution(observations, masks, self.blank_memory(len(masks)), follows)[0]

    def _flatten(self, observation: Any, mask: Any) -> tuple[ndarray, ndarray, bool]:
        batch, many = self.reader.codec.batched(observation)
        observations = self.reader.codec.flatten_batch(batch)
        if not np.isfinite(self.reader.codec.floats(observations)).all():
            raise InputError("The observation holds NaN or infinity.")
        if mask is None and self.mask_source == "observation":
            mask = observation[MASK_KEY]
        if mask is None:
            if self.mask_source:
                warn_once("This policy was trained with action masks. Without mask=, it may act illegally.")
            return observations, np.ones((len(observations), 0), bool), many
        if not isinstance(self.actions, DiscreteActions):
            raise InputError(f"A mask needs discrete actions, not {self.action_space}.")
        masks = self.actions.flatten_masks(mask if many else [mask])
        if len(masks) != len(observations) or not self.actions.has_legal_action(masks).all():
            raise InputError("Give one mask for each observation, with at least one legal action in each.")
        return observations, masks, many


class ActorCriticPolicy(ControlPolicy[ActorCritic]):
    kind, _network_class, _model_class = "actor_critic", ActorCritic, ActorCriticConfig


class QPolicy(ControlPolicy[QNetwork]):
    kind, _network_class, _model_class = "q_network", QNetwork, QNetworkConfig


class SquashedPolicy(ControlPolicy[SquashedActor]):
    kind, _network_class, _model_class = "squashed_actor", SquashedActor, WideModelConfig


class AgentPolicy(ControlPolicy[NoisyActor]):
    kind, _network_class, _model_class = "noisy_actor", NoisyActor, ReluModelConfig


def checked_actions(rows: ndarray) -> ndarray:
    """Stops a NaN before the env would take the blame for it."""
    if np.count_nonzero(np.isfinite(rows)) < rows.size:
        raise Diverged("The policy's network produced NaN or infinity: training diverged. Try a lower lr.")
    return rows


def _box_log_probs(distribution: Distribution, codec: BoxActions, action: Any) -> ndarray:
    assert isinstance(distribution, Gaussian | SquashedGaussian)
    center, scale, low, high = map(torch.from_numpy, (codec.center, codec.scale, codec.low, codec.high))
    mean, log_std = distribution.mean.cpu(), distribution.log_std.cpu()
    # Through the space's own type, so that a bound written as a decimal is still on the bound.
    rows = torch.from_numpy(np.asarray(action, codec.space.dtype).reshape(-1, codec.width).astype(np.float64))
    if isinstance(distribution, Gaussian):
        return (
            Gaussian(center + scale * mean, log_std + scale.log()).clipped_log_prob(rows, low, high).numpy()
        )
    terms = SquashedGaussian(mean, log_std).log_densities((rows - center) / scale) - scale.log()
    return (
        terms.masked_fill(low == high, 0).masked_fill((rows < low) | (rows > high), -np.inf).sum(-1).numpy()
    )
