"""DQN, SAC and MADDPG beside their peers. Run it with `make benchmark-replay`, on an idle machine."""

import argparse
import sys

from trials import setting, take_turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python with benchmarks/peers.txt installed")
    parser.add_argument("--agilerl-python", required=True, help="one with benchmarks/agilerl.txt")
    parser.add_argument("--cases", nargs="+", default=["dqn", "sac", "maddpg"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="timed in each trial, after warm-up")
    options = parser.parse_args()
    cases = {
        "dqn": ("DQN on CartPole-v1", ["replay_trial.py", "dqn"], ["SB3"]),
        "sac": ("SAC on HalfCheetah-v5", ["replay_trial.py", "sac"], ["SBX"]),
        "maddpg": ("MADDPG on spread", ["team_trial.py"], ["BenchMARL", "AgileRL"]),
    }
    for title, (script, *arguments), peers in map(cases.__getitem__, options.cases):
        arguments = [*arguments, options.seconds]
        contenders = {"Corral": [setting(sys.executable, script, "corral", *arguments)]}
        for peer in peers:
            python = options.agilerl_python if peer == "AgileRL" else options.peer_python
            contenders[peer] = [setting(python, script, peer.lower(), *arguments, threads=n) for n in (1, 2)]
        take_turns(title, contenders, options.repeats)


if __name__ == "__main__":
    main()
