"""Collecting on-policy experience from a tensor env, on its device."""

import numpy as np
import torch
from torch import Tensor

from corral.control.collect.rollouts import Rollout, Sightings
from corral.control.envs import Envs, Episode
from corral.control.envs.tensors import TensorEnvs
from corral.control.learn.engine import Engine, TorchEngine
from corral.control.policies.base import ActorCriticPolicy, checked_actions
from corral.core.errors import CorralError, Diverged


class TensorSampler:
    """As `Sampler`. No step waits for the device: what needs the host is done once the rollout is whole."""

    _memory: Tensor
    _totals: Tensor
    """Each env's return and length so far."""

    def __init__(self, envs: Envs, policy: ActorCriticPolicy, rng: np.random.Generator) -> None:
        assert isinstance(envs, TensorEnvs)
        self.envs, self._policy, self._rng = envs, policy, rng
        self._forget()

    def reset(self, seed: int) -> None:
        self.envs.reset(seed)
        self._forget()

    def collect(self, engine: Engine, steps: int) -> tuple[Rollout, Sightings]:
        assert isinstance(engine, TorchEngine)
        envs, reader = self.envs, self._policy.reader
        noises = engine.tensor(envs.action_codec.noise(self._rng, steps * envs.count)).split(envs.count)
        rows, final_values = [], {}
        for t, noise in enumerate(noises):
            raw, masks, memory = envs.rows, envs.legal, self._memory
            actions, log_probs, values, self._memory = engine.act(reader.normalize(raw), masks, noise, memory)
            step = envs.advance(envs.to_env(actions))
            rows.append((raw, masks, memory, actions, log_probs, values, *step[:4]))
            if step.finals:
                final_values[t] = engine.values(reader.normalize(step.finals[0]), self._memory)
            if self._policy.is_recurrent:  # An env that resets in the next step shows its final state first.
                self._memory = self._memory * (~step.ended if step.finals else step.valid)[:, None]

        raw, masks, memory, actions, log_probs, values, *outcomes = map(torch.stack, zip(*rows, strict=True))
        rewards, terminated, ended, valid = outcomes
        if not valid.any():  # One step, in which every env only reset.
            return self.collect(engine, steps)
        next_values = torch.cat([values[1:], engine.values(reader.normalize(envs.rows), self._memory)[None]])
        for t, finals in final_values.items():
            next_values[t] = finals.where(ended[t], next_values[t])
        outcome = rewards.double(), terminated, ended, valid
        rollout = Rollout(
            reader.normalize(raw), next_values, masks, memory, actions, log_probs, values, *outcome
        )
        envs.check()
        self._check(rollout, torch.cat([raw, envs.rows[None]]))
        return rollout, Sightings(self._episodes(rollout), reader.moments_of(raw, valid))

    def _forget(self) -> None:
        count, device = self.envs.count, self.envs.device
        self._memory = torch.zeros(count, self._policy.network.memory.width, device=device)
        self._totals = torch.zeros(count, 2, dtype=torch.float64, device=device)

    def _episodes(self, rollout: Rollout[Tensor]) -> list[Episode]:
        totals = torch.stack([rollout.rewards, rollout.valid.double()], 2)
        for t, goes_on in enumerate(~rollout.ended):
            totals[t] += self._totals
            self._totals = totals[t] * goes_on[:, None]
        finished = zip(rollout.ended.nonzero()[:, 1].tolist(), totals[rollout.ended].tolist(), strict=True)
        return [Episode(env, reward, int(length), None) for env, (reward, length) in finished]

    def _check(self, rollout: Rollout[Tensor], raw: Tensor) -> None:
        """Blame whatever went wrong first, since a NaN spreads from the env to the network and back."""
        codec, actions = self._policy.reader.codec, self._policy.actions
        floats = (
            raw[..., : 4 * codec.float_count].contiguous().view(torch.float32) if codec.has_pixels else raw
        )
        choices = rollout.masks.split(list(actions.sizes), 2) if rollout.masks.shape[2] else ()
        faults = {
            "observation": ~floats.isfinite().all(2),
            **{f"mask {index}": ~choice.any(2) for index, choice in enumerate(choices)},
            "action": ~rollout.actions.isfinite().all(2),
            "reward": ~rollout.rewards.isfinite(),
        }
        firsts = {name: found[0].tolist() for name, flags in faults.items() if len(found := flags.nonzero())}
        if not firsts:
            return
        name, (t, env) = min(firsts.items(), key=lambda fault: fault[1][0])
        if name == "action":
            checked_actions(rollout.actions[t].cpu().numpy())
        if name.startswith("mask"):
            raise CorralError(f"Env {env} allows no action: its action mask is all zero in an episode.")
        raise Diverged(f"Env {env} returned NaN or infinity in its {name}. It must return finite numbers.")
