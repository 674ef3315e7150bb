"""One timed MAPPO trial on spread, in its own process: mappo_trial.py LIBRARY SECONDS SEED.

The sizes are those of JaxMARL's MAPPO for MPE. Its package holds the env but no trainer, and its published
script has a GRU. So the peer is a plain, wholly jitted MAPPO on its env, with Corral's networks and loss.
"""

import os
import sys
from typing import Any

from stopwatch import Stopwatch, keep_to_cores

ENVS, STEPS, AGENTS, EPOCHS, MINIBATCHES, HIDDEN = 128, 128, 3, 4, 4, [128, 128]
LR, GAMMA, LAMBDA, CLIP, ENTROPY_COEF, VALUE_COEF, MAX_GRAD_NORM = 2e-3, 0.99, 0.95, 0.2, 0.01, 0.5, 0.5
ROWS = ENVS * STEPS * AGENTS


def run_corral(seed: int, stopwatch: Stopwatch) -> None:
    import corral

    config = corral.PPOConfig(
        env={"id": "simple_spread_v4", "num_envs": ENVS, "compiled": True},
        critic="central",
        share_parameters=True,
        model={"hidden": HIDDEN, "activation": "relu"},
        rollout_steps=STEPS,
        epochs=EPOCHS,
        minibatch_size=ROWS // MINIBATCHES,
        lr=LR,
        gae_lambda=LAMBDA,
        clip=CLIP,
        entropy_coef=ENTROPY_COEF,
        normalize_observations=False,
        normalize_rewards=False,
        device="cpu",
        seed=seed,
    )
    stopwatch.time_corral(config)


def run_jaxmarl(seed: int, stopwatch: Stopwatch) -> None:
    keep_to_cores(int(os.environ["OMP_NUM_THREADS"]))
    import jax

    iteration, carry = _jitted_mappo(jax.random.key(seed))
    steps = 0
    while True:
        carry, mean_reward = iteration(carry)
        steps += ENVS * STEPS
        print(f"return {25 * AGENTS * float(mean_reward):.1f}", file=sys.stderr)  # Waits for the result.
        if stopwatch.batch_done(steps):
            return


def _jitted_mappo(key: Any) -> tuple[Any, Any]:
    """A function that collects a batch and learns from it, and the first value of what it carries."""
    import flax.linen as nn
    import jax
    import jax.numpy as jnp
    import jaxmarl
    import optax

    env = jaxmarl.make("MPE_simple_spread_v3")
    actor, critic = (
        nn.Sequential(
            [*(layer for width in HIDDEN for layer in (nn.Dense(width), nn.relu)), nn.Dense(outputs)]
        )
        for outputs in (5, 1)
    )
    optimizer = optax.chain(optax.clip_by_global_norm(MAX_GRAD_NORM), optax.adam(LR, eps=1e-5))

    def stacked(by_agent: dict) -> Any:
        return jnp.stack([by_agent[name] for name in env.agents], axis=1)

    def central(seen: Any) -> Any:
        """From [..., agents, 18], each agent's own observation and then the others'."""
        return jnp.concatenate([jnp.roll(seen, -shift, axis=-2) for shift in range(AGENTS)], axis=-1)

    def loss(weights: Any, seen: Any, joined: Any, actions: Any, old: Any, gains: Any, returns: Any) -> Any:
        log_probs = jax.nn.log_softmax(actor.apply(weights[0], seen))
        ratios = jnp.exp(jnp.take_along_axis(log_probs, actions[:, None], 1)[:, 0] - old)
        surrogate = jnp.minimum(ratios * gains, ratios.clip(1 - CLIP, 1 + CLIP) * gains)
        errors = critic.apply(weights[1], joined)[:, 0] - returns
        entropy = -(jnp.exp(log_probs) * log_probs).sum(1)
        return (VALUE_COEF * errors**2 - surrogate - ENTROPY_COEF * entropy).mean()

    def iteration(carry: Any) -> Any:
        weights, moments, world, key = carry
        key, acting, shuffling = jax.random.split(key, 3)

        def step(world: Any, key: Any) -> Any:
            (seen, state), (sampling, stepping) = world, jax.random.split(key)
            log_probs = jax.nn.log_softmax(actor.apply(weights[0], seen))
            actions = jax.random.categorical(sampling, log_probs)
            by_agent = dict(zip(env.agents, actions.T, strict=True))
            following, state, rewards, ends, _ = jax.vmap(env.step)(
                jax.random.split(stepping, ENVS), state, by_agent
            )
            taken = jnp.take_along_axis(log_probs, actions[..., None], -1)[..., 0]
            return (stacked(following), state), (seen, actions, taken, stacked(rewards), stacked(ends))

        world, (seen, actions, taken, rewards, ends) = jax.lax.scan(
            step, world, jax.random.split(acting, STEPS)
        )
        joined = central(jnp.concatenate([seen, world[0][None]]))
        values, discounts = critic.apply(weights[1], joined)[..., 0], GAMMA * ~ends

        def accumulate(later: Any, now: Any) -> Any:
            gain = now[0] + LAMBDA * now[1] * later
            return gain, gain

        errors = rewards + discounts * values[1:] - values[:-1]
        _, gains = jax.lax.scan(accumulate, jnp.zeros_like(values[0]), (errors, discounts), reverse=True)
        columns = seen, joined[:-1], actions, taken, (gains - gains.mean()) / gains.std(), gains + values[:-1]
        batch = [column.reshape(ROWS, *column.shape[3:]) for column in columns]

        def update(learned: Any, rows: Any) -> Any:
            gradients = jax.grad(loss)(learned[0], *(column[rows] for column in batch))
            changes, moments = optimizer.update(gradients, learned[1])
            return (optax.apply_updates(learned[0], changes), moments), None

        orders = jax.vmap(lambda key: jax.random.permutation(key, ROWS))(jax.random.split(shuffling, EPOCHS))
        learned, _ = jax.lax.scan(update, (weights, moments), orders.reshape(EPOCHS * MINIBATCHES, -1))
        return (*learned, world, key), rewards.mean()

    key, *keys = jax.random.split(key, 4)
    observations, state = jax.vmap(env.reset)(jax.random.split(keys[0], ENVS))
    seen = stacked(observations)
    weights = actor.init(keys[1], seen), critic.init(keys[2], central(seen))
    return jax.jit(iteration), (weights, optimizer.init(weights), (seen, state), key)


def main(library: str, seconds: str, seed: str) -> None:
    stopwatch = Stopwatch(float(seconds))
    {"corral": run_corral, "jaxmarl": run_jaxmarl}[library](int(seed), stopwatch)
    stopwatch.report()


if __name__ == "__main__":
    main(*sys.argv[1:])
