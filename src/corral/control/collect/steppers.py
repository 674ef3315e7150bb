"""The inner loop of a rollout: act, step the envs, and keep what happened. In NumPy, or in tensors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from corral.control.batches import Rollout
from corral.control.envs.base import Episode
from corral.control.envs.single import SingleAgentEnvs, Trace
from corral.control.envs.tensors import TensorEnvs
from corral.control.policies.actor_critic import ActorCriticPolicy
from corral.control.spaces.actions import checked_actions
from corral.control.spaces.normalizers import Moments
from corral.control.spaces.tensor_codecs import ActionWriter
from corral.core.errors import CorralError, Diverged

_NOISE_AT_ONCE = 2**14


class RolloutStatistics(NamedTuple):
    """What a rollout adds to a run's statistics."""

    episodes: list[Episode]
    observations: list[Moments]
    """For each of the policy's normalisers."""
    steps: int


class Acted(NamedTuple):
    """The policy's side of a trace. Each array is [time, envs, ...]."""

    states: np.ndarray
    actions: np.ndarray
    log_probs: np.ndarray
    values: np.ndarray
    next_states: np.ndarray
    """The recurrent state after the step, before an ending clears it."""


class Stepper:
    def __init__(self, envs: SingleAgentEnvs, policy: ActorCriticPolicy, rng: np.random.Generator) -> None:
        self._envs, self._policy, self._rng = envs, policy, rng
        self._state = policy.initial_state(envs.count)

    def reset(self, seed: int) -> None:
        self._envs.reset(seed)
        self._state = self._policy.initial_state(self._envs.count)

    def roll_out(self, actor: Any, steps: int) -> tuple[Rollout, RolloutStatistics]:
        """`actor` is the policy, or anything with the same `sample_raw` and `values`."""
        envs, normalize = self._envs, self._policy.preprocessor.normalize
        trace = envs.new_trace(steps)
        episodes, acted = self._act_and_fill(actor, trace)
        if not trace.valid.any():  # One step, in which every env only reset.
            return self.roll_out(actor, steps)
        last_values = actor.values(normalize(trace.observations[-1]), self._state)
        next_values = np.concatenate([acted.values[1:], last_values[None]])
        truncated = (trace.ended & ~trace.terminated).nonzero()
        if len(truncated[0]):  # A time limit is no ending: the value of the final state still counts.
            finals = normalize(trace.final_observations[truncated])
            next_values[truncated] = actor.values(finals, acted.next_states[truncated])
        choices = acted.states, acted.actions, acted.log_probs, acted.values
        outcomes = trace.rewards, trace.terminated, trace.ended, trace.valid
        rollout: Rollout = Rollout(trace.observations[:-1], trace.masks, *choices, *outcomes, None)
        return finish_rollout(rollout, next_values, episodes, self._policy)

    def _act_and_fill(self, actor: Any, trace: Trace) -> tuple[list[Episode], Acted]:
        noises, is_recurrent = self._noises(len(trace.rewards)), self._policy.is_recurrent
        rows = []

        def act(t: int) -> np.ndarray:
            if is_recurrent and t:
                self._forget(trace, t - 1)
            state = self._state
            actions, log_probs, values, self._state = actor.sample_raw(
                trace.observations[t], trace.masks[t], next(noises), state
            )
            rows.append((state, actions, log_probs, values, self._state))
            return actions

        episodes = self._envs.fill_stepwise(trace, act) if is_recurrent else self._envs.fill(trace, act)
        self._forget(trace, -1)
        return episodes, Acted._make(map(np.array, zip(*rows, strict=True)))

    def _forget(self, trace: Trace, t: int) -> None:
        """Clear the recurrent state of each env whose step `t` ended an episode, or only reset."""
        self._state = self._state.copy()
        self._state[trace.ended[t] | ~trace.valid[t]] = 0

    def _noises(self, steps: int) -> Iterator[np.ndarray]:
        """Each step's. Drawing for many steps at once is quicker, and gives the same numbers."""
        codec, count = self._envs.action_codec, self._envs.count
        at_once = max(_NOISE_AT_ONCE // (count * codec.outputs), 1)
        for start in range(0, steps, at_once):
            rows = min(at_once, steps - start) * count
            yield from codec.noise(self._rng, rows).reshape(-1, count, codec.outputs)


def finish_rollout(
    rollout: Rollout, next_values: Any, episodes: list[Episode], policy: ActorCriticPolicy
) -> tuple[Rollout, RolloutStatistics]:
    """`rollout` still holds the envs' raw observations, and no `next_values`."""
    moments = policy.preprocessor.moments_of(rollout.observations, rollout.valid)
    observations = policy.preprocessor.normalize_rollout(rollout.observations)
    finished = rollout._replace(observations=observations, next_values=next_values)
    return finished, RolloutStatistics(episodes, [moments], int(rollout.valid.sum()))


class TensorStepper:
    """As `Stepper`. No step waits for the device: what needs the host is done once the rollout is whole."""

    def __init__(self, envs: SingleAgentEnvs, policy: ActorCriticPolicy, rng: np.random.Generator) -> None:
        assert isinstance(envs, TensorEnvs)
        self._envs, self._policy, self._rng = envs, policy, rng
        self._to_env = ActionWriter(envs.action_codec).to(envs.device)
        self._state = torch.zeros(envs.count, policy.network.memory.width, device=envs.device)
        self._totals = torch.zeros(envs.count, 2, dtype=torch.float64, device=envs.device)
        """Each env's return and length so far."""

    def reset(self, seed: int) -> None:
        self._envs.reset(seed)
        self._state, self._totals = torch.zeros_like(self._state), torch.zeros_like(self._totals)

    def roll_out(self, actor: Any, steps: int) -> tuple[Rollout, RolloutStatistics]:
        envs, normalize = self._envs, self._policy.preprocessor.normalize
        noises = torch.as_tensor(envs.action_codec.noise(self._rng, steps * envs.count), device=envs.device)
        rows, final_values, successes = [], {}, {}
        infos: list[dict[str, float]] = []
        for t, noise in enumerate(noises.split(envs.count)):
            raw, masks, state = envs.rows, envs.legal, self._state
            actions, log_probs, values, self._state = actor.sample(normalize(raw), masks, noise, state)
            step = envs.advance(self._to_env(actions))
            outcome = step.rewards, step.terminated, step.ended, step.valid
            rows.append((raw, masks, state, actions, log_probs, values, *outcome))
            if step.success is not None:
                successes[t] = step.success
            if envs.infos:
                finished = step.ended.nonzero()[:, 0].tolist()
                infos += map(envs.infos.so_far, finished)
                envs.infos.clear(finished)
            if step.finals:
                final_values[t] = actor.values(normalize(step.finals[0]), self._state)
            if self._policy.is_recurrent:  # An env that resets in the next step shows its final state first.
                self._state = self._state * (~step.ended if step.finals else step.valid)[:, None]

        rollout: Rollout = Rollout._make([*map(torch.stack, zip(*rows, strict=True)), None])
        if not rollout.valid.any():  # One step, in which every env only reset.
            return self.roll_out(actor, steps)
        rollout = rollout._replace(rewards=rollout.rewards.double())
        next_values = torch.cat([rollout.values[1:], actor.values(normalize(envs.rows), self._state)[None]])
        for t, finals in final_values.items():
            next_values[t] = finals.where(rollout.ended[t], next_values[t])
        envs.check()
        self._check(rollout, torch.cat([rollout.observations, envs.rows[None]]))
        return finish_rollout(rollout, next_values, self._episodes(rollout, successes, infos), self._policy)

    def _episodes(
        self, rollout: Rollout[Tensor], successes: dict[int, Tensor], infos: list[dict[str, float]]
    ) -> list[Episode]:
        """`successes` are by step, and `infos` for each episode in turn, if any are wanted."""
        totals = torch.stack([rollout.rewards, rollout.valid.double()], 2)
        for t, continues in enumerate(~rollout.ended):
            totals[t] += self._totals
            self._totals = totals[t] * continues[:, None]
        said = {t: flags.tolist() for t, flags in successes.items()}
        episodes: list[Episode] = []
        for (t, env), (reward, length) in zip(
            rollout.ended.nonzero().tolist(), totals[rollout.ended].tolist(), strict=True
        ):
            info = infos[len(episodes)] if infos else {}
            episodes.append(Episode(env, reward, int(length), said[t][env] if t in said else None, info=info))
        return episodes

    def _check(self, rollout: Rollout[Tensor], raw: Tensor) -> None:
        """Blame whatever went wrong first, since a NaN spreads from the env to the network and back."""
        codec, actions = self._policy.preprocessor.codec, self._policy.actions
        floats = raw
        if codec.has_pixels:
            floats = raw[..., : 4 * codec.float_count].contiguous().view(torch.float32)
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
