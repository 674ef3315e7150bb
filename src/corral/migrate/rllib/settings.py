"""An experiment's keys, with a record of which were read and which were left to RLlib's defaults."""

from collections.abc import Mapping, Sequence
from typing import Any

from corral.core.errors import InputError
from corral.core.section import flattened

Recipe = dict[str, Any]

_OTHER_NAMES = {
    "num_workers": ("num_rollout_workers", "num_env_runners"),
    "num_envs_per_worker": ("num_envs_per_env_runner",),
    "train_batch_size": ("train_batch_size_per_learner",),
    "lambda": ("lambda_",),
    "rollout_fragment_length": ("sample_batch_size",),
    "sgd_minibatch_size": ("minibatch_size",),
    "num_sgd_iter": ("num_epochs",),
    "replay_buffer_config.capacity": ("buffer_size",),
    "replay_buffer_config.prioritized_replay": ("prioritized_replay",),
    "replay_buffer_config.prioritized_replay_alpha": (
        "prioritized_replay_alpha",
        "replay_buffer_config.alpha",
    ),
    "replay_buffer_config.prioritized_replay_beta": ("prioritized_replay_beta", "replay_buffer_config.beta"),
    "num_steps_sampled_before_learning_starts": (
        "learning_starts",
        "replay_buffer_config.learning_starts",
        "replay_buffer_config.min_size_for_sampling",
    ),
    "policy_model_config.fcnet_hiddens": ("policy_model.fcnet_hiddens",),
    "policy_model_config.fcnet_activation": ("policy_model.fcnet_activation",),
    "q_model_config.fcnet_hiddens": ("Q_model.fcnet_hiddens",),
    "q_model_config.fcnet_activation": ("Q_model.fcnet_activation",),
}
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}  # RLlib reads YAML 1.1.


class RLlibKeys:
    def __init__(self, values: Any, name: str) -> None:
        if not isinstance(values, Mapping | None):
            raise InputError(f"{name} must hold `key: value` lines.")
        self._name, self._nested = name, values or {}
        self._given = dict(flattened(self._nested))
        self._unread = dict(self._given)
        self.defaults: dict[str, Any] = {}

    def take(self, key: str, default: Any) -> Any:
        """The file's value, or else RLlib's `default`, which is then recorded in `defaults`."""
        if (found := self._find(key)) is None:
            if default is not None:
                self.defaults[key] = default
            return default
        self._unread.pop(found, None)
        value = self._given[found]
        if isinstance(value, str) and value.lower() in _SWITCHES:
            return _SWITCHES[value.lower()]
        if isinstance(default, bool) and isinstance(value, str):
            raise InputError(f"{self._name}.{found} must be true or false (got {value!r}).")
        if type(default) in (int, float) and not isinstance(value, int | float | None) and value != "auto":
            raise InputError(f"{self._name}.{found} must be a number (got {value!r}).")
        return value

    def first(self, *keys: str) -> Any:
        """The value of the first that is given."""
        return next((self.take(key, None) for key in keys if self._find(key)), None)

    def match(self, key: str, value: Any, default: Any) -> None:
        """Corral has only `value` for this key. Anything else is listed as not carried over."""
        if (given := self.take(key, default)) != value:
            self.leave(key, given)

    def leave(self, key: str, value: Any) -> None:
        self._unread[self._find(key) or key] = value
        self.defaults.pop(key, None)

    def choose(self, key: str, default: Any, choices: Sequence[Any]) -> Any:
        """Corral has only `choices`. Anything else is listed as not carried over, and gets the default."""
        if (given := self.take(key, default)) in choices:
            return given
        self.leave(key, given)
        return default

    def whole(self, key: str) -> Any:
        """A mapping as it is written."""
        self._unread = {name: value for name, value in self._unread.items() if name.partition(".")[0] != key}
        return self._nested.get(key) or {}

    def unread(self) -> dict[str, Any]:
        return {f"{self._name}.{key}": value for key, value in self._unread.items()}

    def _find(self, key: str) -> str | None:
        return next((name for name in (key, *_OTHER_NAMES.get(key, ())) if name in self._given), None)
