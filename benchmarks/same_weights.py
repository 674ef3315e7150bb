"""Whether a change of structure left training as it was, bit for bit: same_weights.py REF [WORDS].

Every case trains briefly, is resumed and is evaluated, with the source of the git ref and with the working
tree's. Weights, the rest of the checkpoint, metrics and scores must all be equal, though the tree may store
more. WORDS choose the cases whose names hold one of them.
"""

import hashlib
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from against_ref import environment_of
from safetensors.numpy import load_file

import corral
from corral.regress import tiny

BENCHMARKS = Path(__file__).resolve().parent
TESTS = BENCHMARKS.parent / "tests"


def toy(name: str, /, **kwargs: Any) -> dict[str, Any]:
    return {"id": f"{TESTS}/toys.py:{name}", "kwargs": kwargs}


def tensor_toy(name: str, **kwargs: Any) -> dict[str, Any]:
    return {"id": f"{TESTS}/tensor_toys.py:make", "kwargs": {"name": name, **kwargs}}


DECAY = {"start": 0.01, "end": 0.001, "steps": 400}
PIXELS = {"convolutions": [[4, 3, 2]], "image_features": 8}
PRIORITIZED = {"prioritized": True, "n_step": 3, "beta": {"start": 0.4, "end": 1, "steps": 400}}

CONTROL = {"env.num_envs": 2, "model.hidden": [16, 8], "stop.steps": 192, "eval.every_steps": 96, "lr": DECAY}
REPLAY = CONTROL | {"report_steps": 48, "warmup_steps": 40, "minibatch_size": 16, "replay.size": 150}
LANGUAGE = {"prompts_per_step": 4, "group_size": 4, "max_new_tokens": 5, "stop.steps": 2, "lr": 0.01}
FROM_LOGS = {"model.hidden": [16, 8], "stop.steps": 2, "updates_per_step": 10, "minibatch_size": 16}
BASES = {
    "ppo": CONTROL | {"rollout_steps": 32, "minibatch_size": 24, "epochs": 3},
    "a3c": CONTROL | {"rollout_steps": 8, "report_steps": 48, "workers": 0},
    "dqn": REPLAY | {"target_every_updates": 5, "epsilon.steps": 300},
    "sac": REPLAY | {"updates_per_step": 0.7},
    "td7": REPLAY | {"model.embedding": 8, "target_every_updates": 5},
    "maddpg": REPLAY | {"updates_per_step": 0.3},
    "bc": FROM_LOGS,
    "iql": FROM_LOGS,
    "sft": {"prompts_per_step": 4, "stop.steps": 2, "lr": 0.01},
    "grpo": LANGUAGE,
    "lm_ppo": LANGUAGE,
}
ON_BOTH_ENGINES = {
    "ppo cartpole": {"env": "CartPole-v1", "clip": {"start": 0.3}, "entropy_coef": DECAY, "value_clip": 0.1},
    "ppo pendulum": {"env": "Pendulum-v1", "target_kl": 0.003, "finite_horizon_gae": True},
    "ppo masks": {"env": toy("Masked", sizes=[3, 5]), "clip_rewards": True, "normalize_observations": False},
    "ppo workers": {"env": "CartPole-v1", "workers": 2},
    "ppo tensors": {"env": tensor_toy("reach")},
    "a3c cartpole": {"env": "CartPole-v1", "entropy_coef": DECAY},
    "a3c pendulum": {"env": "Pendulum-v1", "normalize_advantages": True, "normalize_rewards": False},
    "dqn cartpole": {"env": "CartPole-v1", "rollout_steps": 5},
    "dqn masks": {"env": toy("Masked"), "replay": PRIORITIZED, "normalize_observations": True, "tau": 0.5},
    "dqn workers": {"env": "CartPole-v1", "workers": 2, "double": False, "model.dueling": True},
    "sac pendulum": {"env": "Pendulum-v1"},
    "sac options": {"env": toy("Target"), "replay": PRIORITIZED, "normalize_observations": True},
    "sac fixed": {"env": "Pendulum-v1", "tune_entropy_coef": False, "max_grad_norm": 0.1},
    "bc cartpole": {},
    "iql cartpole": {},
    "td7 pendulum": {"env": "Pendulum-v1"},
    "maddpg spread": {"env": "simple_spread_v4", "share_parameters": True, "clip_rewards": True},
    "maddpg state": {"env": toy("Party"), "critic_input": "state", "local_critics": ["cook"]},
    "maddpg matd3": {"env": toy("Party"), "twin_critics": True, "actor_delay": 2, "target_noise": 0.2},
    "maddpg workers": {"env": toy("Party"), "workers": 1, "replay": PRIORITIZED, "noise": DECAY},
}
ON_TORCH = {
    "ppo lstm": {"env": "CartPole-v1", "model.lstm": 4, "sequence_steps": 5},
    "ppo pixels": {"env": toy("Spot"), "model": PIXELS},
    "ppo tensors lstm": {"env": tensor_toy("board", mode="SAME_STEP"), "model": {**PIXELS, "lstm": 4}},
    "ppo loss": {"env": "CartPole-v1", "algorithm": f"{TESTS}/toys.py:Contrarian"},
    "a3c lstm": {"env": toy("Spot"), "model": {**PIXELS, "lstm": 4}},
    "dqn frames": {"env": toy("stacked"), "model": PIXELS, "normalize_observations": True},
    "sac pixels": {"env": toy("boxed", name="Spot"), "model": PIXELS},
    "maddpg pixels": {"env": toy("Solo", name="Spot"), "model": PIXELS},
    "sft plain": {},
    "grpo plain": {},
    "grpo kl": {"kl_coef": 0.1, "epochs": 2, "minibatch_prompts": 2, "micro_batch_tokens": 20},
    "grpo dapo": {"variant": "dapo", "model.lora": 2, "max_new_tokens": [[0, 5], [2, 10]]},
    "grpo gspo": {"variant": "gspo", "epochs": 2, "model.lora": 2, "kl_coef": 0.1},
    "lm_ppo head": {"epochs": 4, "target_kl": 0.01, "clip": {"start": 0.3}},
    "lm_ppo separate": {"critic": "separate", "model.lora": 2, "minibatch_prompts": 3},
}
CASES = ON_TORCH | {
    f"{name} {engine}": {**settings, "engine": engine}
    for name, settings in ON_BOTH_ENGINES.items()
    for engine in ("fused", "torch")
}


@cache
def inputs_of(algorithm: str) -> dict[str, Any]:
    """The keys that name its model or logs, which are written to the working folder."""
    if algorithm in ("bc", "iql"):
        return import_module("corral.regress.logged").setup(Path.cwd())  # An earlier ref may lack it.
    if algorithm == "sft":
        return tiny.setup_demonstrations(Path.cwd())
    return tiny.setup(Path.cwd()) if BASES[algorithm] is LANGUAGE else {"env": "any"}


def leaves(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict | list):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(branch, f"{path}/{key}")
    else:
        yield path, tree


def outcome(name: str) -> dict[str, Any]:
    """Every number that a case leaves behind, by a name that says where it lies."""
    algorithm = name.split()[0]
    config = corral.load_config(algorithm, **inputs_of(algorithm))
    config = config.replace(**BASES[algorithm]).replace(**CASES[name])
    run = corral.train(config.replace(seed=1, eval={"episodes": 2}, log={"progress": False}))
    corral.resume(run, stop={"steps": 2 * config.stop.steps})
    score = corral.evaluate(run, episodes=2, checkpoint="latest")
    found = dict(leaves(run.metrics(), "metrics")) | dict(leaves(score.means, "score"))
    for file in Path(score.checkpoint).glob("*.safetensors"):
        for key, array in load_file(file).items():
            found[f"{file.stem}/{key}"] = hashlib.sha256(array.tobytes()).hexdigest()
    found |= leaves(json.loads(Path(score.checkpoint, "training.json").read_text()), "training.json")
    found.pop("training.json/env", None)  # It names the env, and releases word that differently.
    # Times differ, and so does the folder of each side's language model.
    return {key: value for key, value in found.items() if "seconds" not in key and "/files/" not in key}


def train_here(names: list[str]) -> None:
    logging.getLogger("corral").setLevel(logging.ERROR)
    Path("outcomes.json").write_text(json.dumps({name: outcome(name) for name in names}))


def compare(ref: str, names: list[str], folder: Path) -> int:
    sides = {folder / "ref": environment_of(ref, folder), folder / "tree": Path(sys.executable)}
    variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(BENCHMARKS)}
    processes = []
    for side, python in sides.items():
        side.mkdir()
        command = [python, BENCHMARKS / "same_weights.py", "--here", *names]
        processes.append(subprocess.Popen(command, cwd=side, env=variables))
    if any([process.wait() for process in processes]):  # noqa: C419 (both must have ended)
        return 2
    before, after = (json.loads((side / "outcomes.json").read_text()) for side in sides)
    changed = 0
    for name in names:
        old, new = before[name], after[name]
        differences = sorted(key for key in old if key not in new or old[key] != new[key])
        changed += bool(differences)
        verdict = f"DIFFERS in {', '.join(differences[:4])}" if differences else "same"
        print(f"{name:24} {len(old):4} values  {verdict}")
    print(f"{len(names) - changed} of {len(names)} cases are the same as at {ref}.")
    return int(changed > 0)


if __name__ == "__main__":
    first, *words = sys.argv[1:]
    if first == "--here":
        train_here(words)
    else:
        chosen = [name for name in sorted(CASES) if not words or set(words) & set(name.split())]
        with tempfile.TemporaryDirectory() as temporary:
            sys.exit(compare(first, chosen, Path(temporary)))
