"""DQN, SAC and MADDPG beside their peers, and TD7 on both engines: `make benchmark-replay`, when idle."""

import argparse
import sys

from trials import setting, take_turns


def compare_td7s_engines(seconds: float, repeats: int) -> None:
    for width in 128, 256:
        contenders = {
            engine: [
                setting(sys.executable, "td7_trial.py", engine, width, threads, seconds) for threads in (1, 2)
            ]
            for engine in ("fused", "torch")
        }
        take_turns(f"TD7 on HalfCheetah-v5, {width} wide", contenders, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python with benchmarks/peers.txt installed")
    parser.add_argument("--agilerl-python", required=True, help="one with benchmarks/agilerl.txt")
    parser.add_argument("--cases", nargs="+", default=["dqn", "sac", "td7", "maddpg"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="timed in each trial, after warm-up")
    options = parser.parse_args()
    cases = {
        "dqn": ("DQN on CartPole-v1", ["replay_trial.py", "dqn"], ["SB3"]),
        "sac": ("SAC on HalfCheetah-v5", ["replay_trial.py", "sac"], ["SBX"]),
        "maddpg": ("MADDPG on spread", ["team_trial.py"], ["BenchMARL", "AgileRL"]),
    }
    for case in options.cases:
        if case == "td7":
            compare_td7s_engines(options.seconds, options.repeats)
            continue
        title, (script, *arguments), peers = cases[case]
        arguments = [*arguments, options.seconds]
        contenders = {"Corral, compiled env": [setting(sys.executable, script, "corral", *arguments)]}
        if case == "maddpg":
            contenders["Corral, Python env"] = [setting(sys.executable, script, "corral-python", *arguments)]
        for peer in peers:
            python = options.agilerl_python if peer == "AgileRL" else options.peer_python
            contenders[peer] = [setting(python, script, peer.lower(), *arguments, threads=n) for n in (1, 2)]
        take_turns(title, contenders, options.repeats)


if __name__ == "__main__":
    main()
