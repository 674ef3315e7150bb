# The speed and memory of every algorithm. Give it --baseline or --against.
cases:
  - &case
    name: ppo
    recipe: ppo-cartpole
    overrides: {eval.episodes: 0, stop.steps: 400_000}
    seeds: [0, 1, 2, 3]
    episodes: 0
  - <<: *case
    name: ppo-torch
    overrides: {eval.episodes: 0, stop.steps: 8_000, engine: torch}
  - <<: *case
    name: a3c
    recipe: a3c-cartpole
    overrides: {eval.episodes: 0, stop.steps: 80_000}
  - <<: *case
    name: a3c-convolutions-lstm
    recipe: a3c-pong
    overrides: {eval.episodes: 0, stop.reward: null, stop.steps: 4_800, report_steps: 320}
  - <<: *case
    name: dqn
    recipe: dqn-cartpole
    overrides: {eval.episodes: 0, stop.steps: 50_000, warmup_steps: 500}
  - <<: *case
    name: sac
    recipe: sac-pendulum
    overrides: {eval.episodes: 0, stop.steps: 10_000, warmup_steps: 100, report_steps: 100}
  - <<: *case
    name: td7
    recipe: td7-halfcheetah
    overrides: {eval.episodes: 0, stop.steps: 700, warmup_steps: 100, report_steps: 20}
  - <<: *case
    name: maddpg
    recipe: maddpg-spread
    overrides: {eval.episodes: 0, stop.steps: 3_000, warmup_steps: 200, report_steps: 200}
  - <<: *case
    name: bc
    recipe: bc
    setup: corral.regress.logged:setup
    overrides: {eval.episodes: 0, stop.steps: 100}
  - <<: *case
    name: iql
    recipe: iql
    setup: corral.regress.logged:setup
    overrides: {eval.episodes: 0, stop.steps: 25}
  - <<: *case
    name: grpo
    recipe: grpo
    setup: corral.regress.tiny:setup
    overrides: {eval.episodes: 0, stop.steps: 60}
  - <<: *case
    name: lm_ppo
    recipe: lm_ppo
    setup: corral.regress.tiny:setup
    overrides: {eval.episodes: 0, stop.steps: 60}
  - <<: *case
    name: sft
    recipe: sft
    setup: corral.regress.tiny:setup_demonstrations
    overrides: {eval.episodes: 0, stop.steps: 400}
