"""The README's picture: PPO's training return against wall-clock time. `make curves`, on an idle machine.

The settings are those of ppo_trial.py, and the clock starts when Python is launched. rejax reports no
training returns, so after each batch it plays 100 episodes with sampled actions, off the clock.
"""

import argparse
import json
import os
import subprocess
import sys
import time

import compiled_trial
import ppo_trial
from stopwatch import Stopwatch, keep_to_cores

ENV, STEPS, SEEDS = "CartPole-v1", 81_920, (0, 1, 2)
NAMES = {
    "corral-fused": "Corral, compiled env",
    "corral-python": "Corral, Python env",
    "rejax": "rejax, compiled env",
    "sbx": "SBX, Python env",
    "sb3": "Stable-Baselines3, Python env",
}


class Course(Stopwatch):
    """Prints a row for each batch, until STEPS."""

    def batch_done(self, steps: int, episode_return: float | None = None) -> bool:
        print(json.dumps({"time": time.time(), "steps": steps, "return": episode_return}))
        return steps >= STEPS


def run_rejax(seed: int) -> None:
    keep_to_cores(1)
    import jax
    from rejax.evaluate import evaluate

    case = compiled_trial.CASES["ppo-cartpole"]
    batch_size = case.envs * case.rollout_steps
    ppo = compiled_trial.rejax_algorithm(case).replace(
        eval_callback=lambda *_: None, total_timesteps=batch_size, eval_freq=batch_size
    )
    train = jax.jit(lambda state: ppo.train(train_state=state)[0])
    state, marks = ppo.init_state(jax.random.PRNGKey(seed)), []
    for _ in range(STEPS // batch_size):
        state = jax.block_until_ready(train(state))
        marks.append((time.time(), state))
    play = jax.jit(
        lambda state: evaluate(ppo.make_act(state), state.rng, ppo.env, ppo.env_params, 100, 500)[1]
    )
    for when, state in marks:
        print(
            json.dumps({"time": when, "steps": int(state.global_step), "return": float(play(state).mean())})
        )


def trial(library: str, seed: int) -> None:
    if library.startswith("corral-"):
        ppo_trial.run_corral(library.removeprefix("corral-"), ENV, seed, Course(0))
    elif library == "rejax":
        run_rejax(seed)
    else:
        ppo_trial.run_peer(library, ENV, seed, 1, Course(0))


def follow(python: str, library: str, seed: int) -> list[dict]:
    launched = time.time()
    command = [python, __file__, "--trial", library, str(seed)]
    output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return [row | {"seconds": row["time"] - launched} for row in map(json.loads, output.splitlines())]


def draw(peer_python: str, out: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    from corral.report import charts

    runs: dict[str, list[list[dict]]] = {library: [] for library in NAMES}
    for seed in SEEDS:
        for library, own in runs.items():
            rows = follow(sys.executable if library.startswith("corral-") else peer_python, library, seed)
            own.append(rows)
    with matplotlib.rc_context(charts.STYLE | {"svg.fonttype": "path"}):
        figure = Figure((7.5, 3.1), layout="constrained")
        axes = figure.subplots()
        for index, (library, own) in enumerate(runs.items()):
            for seed, rows in enumerate(own):
                seconds, returns = ([row[key] for row in rows] for key in ("seconds", "return"))
                label = None if seed else NAMES[library]
                axes.plot(seconds, returns, color=charts.COLOURS[index], linewidth=1, label=label)
                print(f"{NAMES[library]}, seed {seed}: {returns[-1]:.0f} after {seconds[-1]:.1f} s")
        axes.set(xlabel="seconds since Python was launched", ylabel="training return", xlim=0, ylim=0)
        axes.set_title(f"PPO on {ENV}: the same settings, {STEPS:,} steps each", loc="left")
        axes.legend(loc="lower right")
        figure.savefig(out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="a Python with benchmarks/peers.txt installed")
    parser.add_argument("--out", default="curves.svg")
    parser.add_argument("--trial", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trial:
        trial(options.trial[0], int(options.trial[1]))
    else:
        draw(options.peer_python, options.out)
