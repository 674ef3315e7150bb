"""From the hyperparameters that a zip stores plainly to Corral's keys."""

import math
import re
from typing import Any

from corral.migrate.sb3.archive import SavedModel

_CONSTANT = re.compile(r"ConstantSchedule\(val=([\d.e+-]+)\)")
_KL_MARGIN = 1.5  # Stable-Baselines3 stops at this many times its target_kl.


class Settings:
    """A layer of config keys, and what could not go into it."""

    def __init__(self, model: SavedModel, algorithm: str, reward_unit: float) -> None:
        self._data = data = model.data
        self.keys: dict[str, Any] = {"env.action_masks": False}  # Stable-Baselines3 obeys none.
        self.lost = ["The optimiser's state"]
        self.estimated: list[str] = []
        self._copy({"gamma": "gamma", "n_envs": "env.num_envs"})
        self._copy_constant("learning_rate", "lr")
        if data["seed"] is not None:
            self.keys["seed"] = data["seed"]
        if data["_total_timesteps"]:
            self.keys["stop.steps"] = int(data["_total_timesteps"])
        if "max_grad_norm" in data:
            self.keys["max_grad_norm"] = data["max_grad_norm"] if data["max_grad_norm"] < math.inf else None
        if {"optimizer_class", "optimizer_kwargs"} & data["policy_kwargs"].keys():
            self.lost.append("The optimiser's class and arguments: Corral uses Adam")
        if algorithm == "PPO":
            self._ppo()
        elif algorithm == "A2C":
            self._on_policy()
            self.keys["workers.count"] = 0
        elif algorithm == "DQN":
            self._dqn()
        else:
            self._sac(model, reward_unit)

    def _copy(self, names: dict[str, str]) -> None:
        for name, key in names.items():
            self._copy_constant(name, key)

    def _copy_constant(self, name: str, key: str) -> None:
        value = self._data.get(name)
        if not isinstance(value, dict):
            if value is not None:
                self.keys[key] = value
        elif constant := _CONSTANT.fullmatch(str(value.get("value_schedule"))):
            self.keys[key] = float(constant[1])
        else:
            self.lost.append(f"{name}, which is a schedule or is pickled: set {key}")

    def _on_policy(self) -> None:
        self._copy(
            {
                "n_steps": "rollout_steps",
                "gae_lambda": "gae_lambda",
                "ent_coef": "entropy_coef",
                "vf_coef": "value_coef",
                "normalize_advantage": "normalize_advantages",
            }
        )

    def _ppo(self) -> None:
        self._on_policy()
        self._copy(
            {
                "batch_size": "minibatch_size",
                "n_epochs": "epochs",
                "clip_range": "clip",
                "clip_range_vf": "value_clip",
                "target_kl": "target_kl",
            }
        )
        if "target_kl" in self.keys:
            self.keys["target_kl"] *= _KL_MARGIN

    def _off_policy(self, default_train_freq: int) -> None:
        data = self._data
        self.keys["replay.n_step"] = 1  # For a zip from before n_steps.
        self._copy(
            {
                "buffer_size": "replay.size",
                "n_steps": "replay.n_step",
                "learning_starts": "warmup_steps",
                "batch_size": "minibatch_size",
                "tau": "tau",
            }
        )
        self.lost.append("The target networks, which start as copies of the learned ones")
        self.lost.append("The replay buffer: the policy fills a new one for warmup_steps")
        buffer = data.get("replay_buffer_class") or {}
        if buffer.get("__module__") not in (None, "stable_baselines3.common.buffers"):
            self.lost.append(f"replay_buffer_class, from {buffer['__module__']}")
        if data["action_noise"]:
            self.lost.append("action_noise")
        self._update_rate(default_train_freq)

    def _update_rate(self, default_train_freq: int) -> None:
        """train_freq is pickled, but the counts of steps and updates show it."""
        data = self._data
        burst, envs, updates = data["gradient_steps"], data["n_envs"], data["_n_updates"]
        if burst < 1:  # -1 is an update for each step.
            self.keys["updates_per_step"] = 1.0
            self.lost.append("train_freq, which is pickled: set rollout_steps")
            return
        steps = data["num_timesteps"] - data["learning_starts"]
        train_freq = round(burst * steps / (envs * updates)) if updates else 0
        if train_freq >= 1:
            self.estimated.append(
                f"train_freq is pickled. By the count of updates, it was about {train_freq}."
            )
        else:
            train_freq = default_train_freq
            self.lost.append("train_freq, which is pickled: set rollout_steps and updates_per_step")
        self.keys |= {"rollout_steps": train_freq, "updates_per_step": burst / (train_freq * envs)}

    def _dqn(self) -> None:
        data = self._data
        self._off_policy(default_train_freq=4)
        # The target moves only between bursts of updates.
        between = round(data["target_update_interval"] * self.keys["updates_per_step"])
        self.keys |= {"double": False, "target_every_updates": max(between, data["gradient_steps"], 1)}
        # Exploration goes on from where it stood: starting at 1 again would fill the buffer with noise.
        left = round(data["exploration_fraction"] * data["_total_timesteps"] - data["num_timesteps"])
        now, final = data["exploration_rate"], data["exploration_final_eps"]
        self.keys["epsilon"] = {"start": now, "end": final, "steps": left} if left > 0 else final

    def _sac(self, model: SavedModel, reward_unit: float) -> None:
        data = self._data
        self._off_policy(default_train_freq=1)
        if (interval := data["target_update_interval"]) > 1:  # Corral's targets move at every update.
            self.keys["tau"] = 1 - (1 - data["tau"]) ** (1 / interval)
        is_tuned = "log_ent_coef" in model.variables
        temperature = (
            model.variables["log_ent_coef"].exp() if is_tuned else model.variables["ent_coef_tensor"]
        )
        self.keys |= {"entropy_coef": temperature.item() * reward_unit, "tune_entropy_coef": is_tuned}
        if is_tuned:
            self._copy_constant("target_entropy", "target_entropy")
        if (count := data["policy_kwargs"].get("n_critics", 2)) != 2:
            self.lost.append(f"n_critics={count}: Corral has two, which start as the first and the last")
