# The scores in docs/benchmarks.md, and MADDPG beside independent DDPG. It takes many hours on a small machine.
cases:
  - {name: ppo-cartpole, recipe: ppo-cartpole, pass: {reward: 475}}
  - {name: ppo-pendulum, recipe: ppo-pendulum, pass: {reward: -200}}
  - {name: ppo-halfcheetah, recipe: ppo-halfcheetah, pass: {reward: 4_500}}
  - {name: ppo-hopper, recipe: ppo-hopper, pass: {reward: 2_500}}
  - {name: ppo-walker2d, recipe: ppo-walker2d, pass: {reward: 3_500}}
  - {name: ppo-lunarlander, recipe: ppo-lunarlander, pass: {reward: 200}}
  - {name: ppo-minigrid, recipe: ppo-minigrid, pass: {reward: 0.9}}
  - name: ppo-acrobot-defaults
    recipe: ppo
    overrides: {env: Acrobot-v1, stop.steps: 198_656}
    pass: {reward: -100}
  - {name: a3c-cartpole, recipe: a3c-cartpole, pass: {reward: 475}}
  - {name: a3c-cartpole-ray, recipe: a3c-cartpole, overrides: {workers.backend: ray}, pass: {reward: 475}}
  - name: a3c-pong
    recipe: a3c-pong
    overrides: {eval.num_envs: 25}
    seeds: [0]
    timeout_seconds: 30_000
    pass: {reward: 17}
  - {name: dqn-cartpole, recipe: dqn-cartpole, pass: {reward: 475}}
  - {name: sac-pendulum, recipe: sac-pendulum, pass: {reward: -200}}
  - name: sac-halfcheetah
    recipe: sac-halfcheetah
    overrides: {stop.steps: 60_000}
    seeds: [0]
    pass: {reward: 4_000}
  - {name: sac-reach-her, recipe: sac-reach-her, pass: {reward: 0.95}}
  - {name: td7-halfcheetah, recipe: td7-halfcheetah, seeds: [0, 1], timeout_seconds: 30_000, pass: {reward: 11_000}}
  - {name: maddpg-two-step, recipe: maddpg-two-step, seeds: [0, 1, 2, 3, 4], pass: {reward: 7.9}}
  - {name: maddpg-speaker-listener, recipe: maddpg-speaker-listener, episodes: 500, pass: {reward: -23}}
  - name: maddpg-speaker-listener-independent
    recipe: maddpg-speaker-listener
    overrides: {local_critics: true}
    episodes: 500
    pass: {reward: -36}
  - {name: maddpg-spread, recipe: maddpg-spread, episodes: 500, pass: {reward: -35}}
  - name: maddpg-spread-independent
    recipe: maddpg-spread
    overrides: {local_critics: true}
    episodes: 500
    pass: {reward: -51}
  - {name: maddpg-adversary, recipe: maddpg-adversary, episodes: 500, pass: {reward: 7}}
  - {name: mappo-spread, recipe: mappo-spread, episodes: 500, pass: {reward: -28}}
  - {name: mappo-speaker-listener, recipe: mappo-speaker-listener, episodes: 500, pass: {reward: -18}}
  - {name: mappo-foraging, recipe: mappo-foraging, episodes: 500, pass: {reward: 0.9}}
  - {name: ppo-tic-tac-toe, recipe: ppo-tic-tac-toe, episodes: 1000, pass: {reward: 0.8}}
  - {name: ppo-connect-four, recipe: ppo-connect-four, seeds: [0], episodes: 1000, pass: {reward: 0.94}}
  - {name: ppo-pushcube, recipe: ppo-pushcube, seeds: [0], timeout_seconds: 30_000, pass: {reward: 0.85}}
  - {name: bc, recipe: bc, setup: "corral.regress.logged:setup", pass: {reward: 200}}
  - {name: iql, recipe: iql, setup: "corral.regress.logged:setup", pass: {reward: 200}}
  - {name: grpo-arithmetic, recipe: grpo-arithmetic, seeds: [0, 1], pass: {reward: 0.7}}
  - {name: lm-ppo-arithmetic, recipe: lm-ppo-arithmetic, seeds: [0, 1], pass: {reward: 0.7}}
  - {name: grpo-calculator, recipe: grpo-calculator, seeds: [0, 1], pass: {reward: 0.8}}
  - name: sft
    recipe: sft
    setup: corral.regress.tiny:setup_demonstrations
    overrides: {eval.metric: reward, lr: {start: 5e-3, end: 0}, stop.steps: 600}
    pass: {reward: 0.9}
