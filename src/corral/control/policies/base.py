"""What every policy of one agent does. Each kind differs only in its network."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from corral.control.config.base import ControlConfig
from corral.control.config.model import ModelConfig, saved_keys
from corral.control.envs.base import AgentSpec
from corral.control.envs.conventions import MASK_KEY
from corral.control.export import onnx
from corral.control.networks.base import PolicyNetwork, control_device
from corral.control.policies.likelihood import env_log_probs
from corral.control.spaces.actions import action_codec, checked_actions
from corral.control.spaces.log_values import action_values
from corral.control.spaces.normalizers import ObservationNormalizer
from corral.control.spaces.observations import ObservationCodec, paths_of
from corral.control.spaces.preprocessor import Preprocessor
from corral.control.spaces.storage import layout, space_from_state, space_to_state
from corral.core import references
from corral.core.errors import InputError
from corral.core.log import warn_once
from corral.core.protocols import State
from corral.functional.distributions import Distribution
from corral.runtime.storage.checkpoints import save_policy
from corral.runtime.storage.run import PathLike

Network = TypeVar("Network", bound=PolicyNetwork)


class ControlPolicy(Generic[Network]):
    """Raw observations in, actions inside the env's space out."""

    kind: ClassVar[str]
    network_class: ClassVar[Callable[..., Any]]
    model_class: ClassVar[type[ModelConfig]]
    holds_critic: ClassVar[bool] = False
    takes_tensors = False
    """Whether it trains on an env's tensors where they lie, never through NumPy."""

    def __init__(self, spec: AgentSpec, model: ModelConfig, normalize_observations: bool) -> None:
        self.spec, self.actions, self.mask_source = spec, spec.action_codec, spec.mask_source
        self.observation_space, self.action_space = spec.observation_codec.space, spec.action_codec.space
        codec = spec.observation_codec
        self.preprocessor = Preprocessor(codec, normalize_observations, lambda: self.network.device)
        self._model = model
        # With dropout or batch statistics, an update would not see the policy that acted.
        self.network: Network = self._new_network(model).eval()
        self._state: ndarray | None = None
        """The recurrent state that `act` carries from one call to the next."""

    def _new_network(self, model: ModelConfig) -> Network:
        return type(self).network_class(self.spec.observation_codec, self.actions, model)

    @classmethod
    def for_envs(cls, spec: AgentSpec, config: ControlConfig) -> Self:
        """A new policy for envs of that `spec`, on the run's device."""
        policy = cls(spec, config.model, config.normalize_observations)
        policy.network.to(control_device(config, policy.network))
        return policy

    @property
    def normalizer(self) -> ObservationNormalizer | None:
        return self.preprocessor.normalizer

    @property
    def is_recurrent(self) -> bool:
        return self.network.memory.width > 0

    def reset(self, ended: Any = None) -> None:
        """Forget the episode so far: in every env, or in those of a batch that `ended` marks."""
        if ended is None or self._state is None:
            self._state = None
        elif np.size(ended) == len(self._state):
            self._state[np.ravel(ended).astype(bool)] = 0
        else:
            raise InputError(f"reset() takes a flag for each of the {len(self._state)} envs, or nothing.")

    def act(
        self,
        observation: Any,
        *,
        deterministic: bool = True,
        mask: Any = None,
        rng: np.random.Generator | None = None,
    ) -> Any:
        """The action for one observation, or the actions for a batch as a vector env lays it out.

        `mask` marks the legal actions, and a mask in the observation holds too. `rng` seeds a sampled action.
        A recurrent policy remembers what it has seen, until `reset`.
        """
        observations, masks, many = self._flatten(observation, mask)
        state = self.initial_state(len(observations)) if self._state is None else self._state
        if len(state) != len(observations):
            raise InputError(
                f"This policy remembers {len(state)} envs, and was given {len(observations)} observations. "
                "Call reset() first."
            )
        sampling = None if deterministic else np.random.default_rng(rng)
        actions, state = self.act_flat(observations, masks, state, sampling)
        self._state = state if self.is_recurrent else None
        return actions if many else self.actions.split(actions)[0]

    @torch.no_grad()
    def log_prob(self, observation: Any, action: Any, *, mask: Any = None, starts: Any = None) -> Any:
        """The log-probability that a sampled action reaches the env as `action`, for one or for a batch.

        In a Box this is a density in the env's units, and at a bound the mass of the tail clipped to it.
        A recurrent policy takes a batch of steps in their order, where `starts` marks each episode's first.
        """
        observations, masks, many = self._flatten(observation, mask)
        values = action_values(self.action_space, action, len(observations))
        distribution = self._distribution_of_steps(observations, masks, starts)
        log_probs = env_log_probs(distribution, self.actions, values)
        return log_probs.astype(np.float64) if many else float(log_probs[0])

    @torch.no_grad()
    def distribution(self, observations: Any, *, mask: Any, starts: Any) -> tuple[Distribution, ndarray]:
        """What `log_prob` reads, for a batch, and the masks that it obeys."""
        rows, masks, _ = self._flatten(observations, mask)
        return self._distribution_of_steps(rows, masks, starts), masks

    def act_flat(
        self, observations: ndarray, masks: ndarray, state: ndarray, rng: np.random.Generator | None
    ) -> tuple[Any, ndarray]:
        """Actions for flattened observations, sampled if there is an `rng`, and the next recurrent state."""
        rows, next_state = self.action_rows(observations, masks, state, rng)
        return self.actions.to_env(checked_actions(rows)), next_state

    @torch.no_grad()
    def action_rows(
        self, observations: ndarray, masks: ndarray, state: ndarray, rng: np.random.Generator | None
    ) -> tuple[ndarray, ndarray]:
        """As `act_flat`, before the actions are converted to the env's space."""
        distribution, next_state = self._distribution(observations, masks, state)
        if rng is None:
            rows = distribution.mode()
        else:
            rows = distribution.sample(self._tensor(self.actions.noise(rng, len(observations))))
        return rows.cpu().numpy(), next_state.cpu().numpy()

    def greedy(self) -> Any:
        """What gives `act_flat`'s deterministic actions fastest, until the policy next changes."""
        return self

    def save(self, path: PathLike) -> None:
        """Write a new folder, for `load_policy`, `export` or `init_from`."""
        save_policy(self, path)

    def export(self, path: Path, *, merge_lora: bool) -> None:
        onnx.export(self, path, merge_lora)

    def initial_state(self, count: int) -> ndarray:
        return np.zeros((count, self.network.memory.width), np.float32)

    def state_dict(self) -> State:
        network = self._model.network and references.to_text(self._model.network)
        shape = {name: getattr(self._model, name) for name in self.model_class.model_fields}
        return {
            "observation_space": space_to_state(self.observation_space),
            "action_space": space_to_state(self.action_space),
            "model": {**shape, "network": network},
            "mask_source": self.mask_source,
            "central_width": self.spec.central_width,
            "normalizer": self.normalizer.state_dict() if self.normalizer else None,
            "weights": {name: weight.clone() for name, weight in self.network.state_dict().items()},
        }

    def load_state_dict(self, state: State) -> None:
        observation_space = space_from_state(state["observation_space"])
        action_space = space_from_state(state["action_space"])
        if layout(observation_space) == layout(self.observation_space):
            observation_space = self.observation_space
        saved_model, own_model = map(self._architecture, (self.model_class(**saved_keys(state)), self._model))
        pairs = {
            "the observation space": (observation_space, self.observation_space),
            "the action space": (action_space, self.action_space),
            "the order of the action's parts": (paths_of(action_space), paths_of(self.action_space)),
            **{f"model.{key}": (saved_model[key], own_model[key]) for key in own_model},
            "the central critic's number of inputs": (state.get("central_width", 0), self.spec.central_width),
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
        state = {**state, "model": {**saved_keys(state), "network": network or saved_network}}
        observations, actions = map(space_from_state, (state["observation_space"], state["action_space"]))
        spec = AgentSpec(ObservationCodec(observations), action_codec(actions), state["mask_source"])
        spec = spec._replace(central_width=state.get("central_width", 0))
        with torch.random.fork_rng(devices=[]):  # Loading must not move the caller's random stream.
            policy = cls(spec, cls.model_class(**state["model"]), state["normalizer"] is not None)
        policy.load_state_dict(state)
        return policy

    @classmethod
    def _architecture(cls, model: ModelConfig) -> dict[str, Any]:
        """The keys that weights depend on, as a user writes them."""
        names = set(cls.model_class.model_fields) - {"network", "log_std"}
        if not cls.holds_critic:
            names.discard("critic_hidden")
        keys = model.model_dump(mode="json", include=names)
        return {**keys, "network": model.network and references.name_of(model.network)}

    def _tensor(self, array: ndarray | Tensor) -> Tensor:
        return torch.as_tensor(array, device=self.network.device)

    def _distribution(
        self, observations: ndarray, masks: ndarray, state: ndarray, follows: Tensor | None = None
    ) -> tuple[Distribution, Tensor]:
        inputs = self.preprocessor.read(observations)
        features, next_state = self.network.features(inputs, self._tensor(state), follows)
        return self.network.distribution(features, self._tensor(masks)), next_state

    def _distribution_of_steps(self, observations: ndarray, masks: ndarray, starts: Any) -> Distribution:
        follows = None
        if self.is_recurrent:
            if starts is None or np.size(starts) != len(observations) or not np.ravel(starts)[0]:
                raise InputError(
                    "A recurrent policy's probabilities depend on the episode so far. Give its steps in "
                    "order from the first, with starts=[True, False, ...]."
                )
            follows = self._tensor(~np.ravel(starts).astype(bool))
        return self._distribution(observations, masks, self.initial_state(len(masks)), follows)[0]

    def _flatten(self, observation: Any, mask: Any) -> tuple[ndarray, ndarray, bool]:
        batch, many = self.preprocessor.codec.batched(observation)
        observations = self.preprocessor.codec.flatten_batch(batch)
        if not np.isfinite(self.preprocessor.codec.floats(observations)).all():
            raise InputError("The observation holds NaN or infinity.")
        held = observation[MASK_KEY] if self.mask_source == "observation" else None
        if mask is None and held is None:
            if self.mask_source:
                warn_once("This policy was trained with action masks. Without mask=, it may act illegally.")
            return observations, np.ones((len(observations), 0), bool), many
        if not (choices := self.actions.choices):
            raise InputError(f"A mask needs discrete actions, not {self.action_space}.")
        given = held if mask is None else mask
        masks = choices.flatten_masks(given if many else [given])
        if len(masks) != len(observations) or not choices.has_legal_action(masks).all():
            raise InputError("Give one mask for each observation, with at least one legal action in each.")
        if mask is not None and held is not None:
            both = masks & choices.flatten_masks(held if many else [held])
            # The given mask stands alone where that leaves nothing, as in a final observation.
            masks = np.where(choices.has_legal_action(both)[:, None], both, masks)
        return observations, masks, many
