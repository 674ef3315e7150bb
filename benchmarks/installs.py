"""Install the last commit as users would, outside the checkout, and run each part: `make check-install`."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BRIEF = "eval.episodes=0 stop.steps=1"
RECORD = "record cartpole --episodes 3 --out logs.parquet"
# What each extra must be able to do alone. `cartpole` is the run that the core trained.
JOBS = {
    "atari": [f"train a3c-pong workers=0 stop.reward=null {BRIEF}"],
    "export": ["export cartpole --out policy.onnx"],
    "llm": [f"train grpo-arithmetic eval.at_start=false prompts_per_step=1 group_size=2 {BRIEF}"],
    "minari": [f"train bc logs=minari-set logs.test_share=0 {BRIEF}"],
    "mujoco": [f"train ppo-halfcheetah {BRIEF}"],
    "multiagent": ["train maddpg-spread eval.episodes=0 stop.steps=2500"],
    "ope": [
        RECORD,
        "ope logs.parquet --policy cartpole",
        f"train iql logs=logs.parquet logs.test_share=0 {BRIEF}",
    ],
    "ray": [f"train a3c-cartpole workers.backend=ray {BRIEF}"],
    "report": ["report cartpole --out report.html"],
    "robot": [f"train ppo-pushcube workers=0 env.num_envs=1 rollout_steps=8 stop.reward=null {BRIEF}"],
    "sklearn": [
        "record cartpole --episodes 5 --out five.parquet",
        "ope five.parquet --policy uniform --estimators wis --estimate-propensities",
    ],
    "tensorboard": [f"train ppo-cartpole log.tensorboard=true {BRIEF}"],
    "tune": ["tune ppo-cartpole stop.steps=1 --trials 2 --finalists 1 --repeats 1 --out search"],
    "video": ["eval cartpole --episodes 1 --video video.mp4"],
    "wandb": [f"train ppo-cartpole log.wandb=true {BRIEF}"],
}

WRITE_HDF5 = """
import h5py
steps = {"actions": [0, 1], "rewards": [0, 1], "terminations": [False, True], "truncations": [False, False]}
with h5py.File("minari-set/main_data.hdf5", "w") as file:
    file.create_group("episode_0").update(steps | {"observations": [[0.0], [0.5], [1.0]]})
"""


def begin_minari_set() -> None:
    """Its HDF5 file stays empty until h5py is installed."""
    spaces = {"observation_space": '{"type": "Box", "shape": [1]}', "action_space": '{"type": "Discrete"}'}
    Path("minari-set").mkdir()
    Path("minari-set/metadata.json").write_text(json.dumps({"total_episodes": 1, **spaces}))
    Path("minari-set/main_data.hdf5").touch()


def run(*command: object, status: int = 0) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode != status or "Traceback" in done.stderr:
        raise SystemExit(f"{command} ended with status {done.returncode}:\n{done.stderr[-3000:]}")
    return done.stderr


def pip(environment: str, *arguments: object) -> None:
    run(f"{environment}/bin/python", "-m", "pip", *arguments, "--constraint", ROOT / "constraints.txt")


def corral(environment: str, words: str, *prefix: str, status: int = 0) -> str:
    return run(*prefix, f"{environment}/bin/python", "-m", "corral", *words.split(), status=status)


def read_only(folder: str) -> list[str]:
    """A prefix for commands. Permissions do not bind root, who gets a read-only mount of its own instead."""
    if os.geteuid():
        return [
            "sh",
            "-c",
            f'chmod -R a-w {folder}; "$@"; status=$?; chmod -R u+w {folder}; exit $status',
            "-",
        ]
    return ["unshare", "--mount", "sh", "-c", f'mount --bind -o ro {folder} {folder} && exec "$@"', "-"]


def main(extras: list[str]) -> None:
    os.environ["WANDB_MODE"] = "offline"
    run(sys.executable, "-m", "venv", "core")
    pip("core", "wheel", "--no-deps", f"git+{ROOT.as_uri()}")
    (wheel,) = Path().glob("corral-*.whl")
    pip("core", "install", "--no-compile", wheel)
    corral("core", "train ppo-cartpole --out cartpole", *read_only("core"))
    assert not any(Path("core").rglob("*.nbi"))
    run("core/bin/corral", "eval", "cartpole")
    print("core: trains from a read-only site-packages", flush=True)
    begin_minari_set()
    for name in extras:
        started, own = time.time(), f"with-{name}"
        shutil.copytree("core", own, symlinks=True, copy_function=os.link)  # As new, without unpacking torch.
        if name == "git":
            run(f"{own}/bin/python", "-m", "pip", "uninstall", "--yes", "corral")
            pip(own, "install", f"git+{ROOT.as_uri()}", ROOT / "examples/plugin")
        else:
            assert re.search(
                rf'pip install "corral\[({name}|ope)\]"', corral("core", JOBS[name][0], status=2)
            )
            pip(own, "install", "--no-compile", f"{wheel}[{name}]")
        if name == "minari":
            run(f"{own}/bin/python", "-c", WRITE_HDF5)
        for words in JOBS.get(name, [f"train ppo-cartpole {BRIEF}", f"train cem {BRIEF}"]):
            corral(own, words)
        shutil.rmtree(own)
        print(f"{name}: works alone ({time.time() - started:.0f} s)", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(sys.argv[1:] or ["git", *JOBS])
