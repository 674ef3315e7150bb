"""What `kills.py` kills: small runs of every algorithm, and of features in pairs."""

import sys
from pathlib import Path
from typing import Any

import corral
from corral.regress import logged, tiny

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.append(str(TESTS / "language"))

SMALL = {"model.hidden": [16], "env.num_envs": 2}
ROLLOUTS = SMALL | {"rollout_steps": 32, "epochs": 2}
REPLAY = SMALL | {"warmup_steps": 50, "report_steps": 100, "minibatch_size": 16, "updates_per_step": 0.2}
TD7 = REPLAY | {"model.embedding": 8, "target_every_updates": 7}
STACKED = [{"name": "FrameStackObservation", "kwargs": {"stack_size": 2}}, "FlattenObservation"]
GRAVITY = {"g": {"start": 2, "end": 10, "steps": 5000}}
BITS = {"id": "stable_baselines3.common.envs:BitFlippingEnv", "kwargs": {"n_bits": 4}}
MAZE = {"id": "gymnasium_robotics:PointMaze_UMaze-v3", "kwargs": {"max_episode_steps": 20}}
SHOP = f"{TESTS.parent}/examples/stock_control.py:Shop"

CONTROL: dict[str, dict[str, Any]] = {
    "ppo": ROLLOUTS | {"env.id": "CartPole-v1"},
    "ppo: wrappers, curriculum": ROLLOUTS
    | {"env.id": "Pendulum-v1", "env.wrappers": STACKED, "env.schedule": GRAVITY},
    "ppo: compiled env, memory": ROLLOUTS | {"env.id": SHOP, "model.lstm": 4},
    "ppo: central critic, workers": ROLLOUTS
    | {"env.id": "simple_spread_v4", "critic": "central", "workers": 2},
    "ppo: self-play, memory": ROLLOUTS
    | {"env.id": "tictactoe_v3", "self_play": {"enabled": True, "every_steps": 100}, "model.lstm": 4},
    "a3c: workers": SMALL | {"env.id": "CartPole-v1", "report_steps": 320, "workers": 1},
    "dqn: priorities, full buffer": REPLAY
    | {"env.id": "CartPole-v1", "replay": {"prioritized": True, "size": 300}},
    "dqn: hindsight, workers": REPLAY | {"env": BITS, "replay.hindsight": True, "workers": 2},
    "sac": REPLAY | {"env.id": "Pendulum-v1"},
    "sac: curriculum, another env for evaluation": REPLAY
    | {"env.id": "Pendulum-v1", "env.schedule": GRAVITY, "eval.env.kwargs": {"g": 12}},
    "td7": TD7 | {"env.id": "Pendulum-v1"},
    "td7: hindsight, n-step": TD7 | {"env": MAZE, "replay": {"hindsight": True, "n_step": 3}},
    "maddpg": REPLAY | {"env.id": "simple_spread_v4", "share_parameters": True},
}
FROM_LOGS = ("bc", "iql", "dqn: logs in the buffer")
LANGUAGE = ("grpo", "lm_ppo", "sft", "grpo: tools, warm start", "lm_ppo: game, LoRA", "grpo: tools, sharding")
SEARCHES = {"tune": "dqn: priorities, full buffer", "tune: self-play": "ppo: self-play, memory"}
CASES = [*CONTROL, *FROM_LOGS, *LANGUAGE, *SEARCHES]


def config_of(case: str, folder: Path) -> corral.RunConfig:
    """Any model or logs that it needs are written to `folder`."""
    case = SEARCHES.get(case, case)
    algorithm = case.partition(":")[0]
    if case in LANGUAGE:
        return _language(case, algorithm, folder)
    if case in CONTROL:
        return corral.load_config(algorithm, **CONTROL[case])
    keys = logged.setup(folder)
    if algorithm == "dqn":
        return corral.load_config(algorithm, **REPLAY, **{"env.id": keys["env"], "replay.logs": keys["logs"]})
    return corral.load_config(algorithm, **keys, updates_per_step=10)


def _language(case: str, algorithm: str, folder: Path) -> corral.RunConfig:
    import agents

    if case == algorithm:
        return corral.load_config(
            case, **(tiny.setup_demonstrations if case == "sft" else tiny.setup)(folder)
        )
    model, brief = agents.make_model(folder / "model"), {"max_new_tokens": 12}
    if "game" in case:
        return agents.playing(model, algorithm, model={"lora": 2}, **brief)
    config = agents.calling(model, rewards="length", **brief)
    if "sharding" in case:
        return config.replace(model={"shard": True})
    return config.replace(warm_start={"path": f"{agents.AGENTS}:demonstrations", "steps": 40})
