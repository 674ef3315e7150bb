# Every algorithm learns a small task. Each bar lies well below the usual score, and far above a random policy's.
cases:
  - name: ppo
    recipe: ppo-cartpole
    overrides: {eval.episodes: 0}
    episodes: 20
    pass: {reward: 200, within_steps: 50_000}
  - name: a3c
    recipe: a3c-cartpole
    overrides: {eval.episodes: 0, workers: 0}
    episodes: 20
    pass: {reward: 120, within_steps: 40_000}
  - name: dqn
    recipe: dqn-cartpole
    overrides: {eval: {episodes: 4, every_steps: 2_000}, epsilon.steps: 3_000, lr: 1e-3}
    episodes: 20
    pass: {reward: 60, within_steps: 8_000}
  - name: sac
    recipe: sac-pendulum
    overrides: {eval.episodes: 0, minibatch_size: 64, lr: 3e-3, gamma: 0.95, tau: 0.02, warmup_steps: 500}
    episodes: 20
    pass: {reward: -500, within_steps: 4_000}
  - name: td7
    recipe: td7
    overrides:
      env: Pendulum-v1
      eval.episodes: 0
      model: {hidden: [32, 32], embedding: 16}
      minibatch_size: 64
      lr: 3e-3
      gamma: 0.95
      target_every_updates: 25
      warmup_steps: 1_000
    episodes: 20
    pass: {reward: -500, within_steps: 8_000}
  - name: maddpg
    recipe: maddpg-two-step
    overrides: {eval.episodes: 0}
    episodes: 1
    pass: {reward: 7.2, within_steps: 10_000}
  - name: bc
    recipe: bc
    setup: corral.regress.logged:setup
    overrides: {eval.episodes: 0, model.hidden: [32, 32], lr: 3e-3}
    episodes: 10
    pass: {reward: 120, within_steps: 10}
  - name: iql
    recipe: iql
    setup: corral.regress.logged:setup
    overrides: {eval.episodes: 0, model.hidden: [32, 32], lr: 3e-3}
    episodes: 10
    pass: {reward: 120, within_steps: 10}
  - name: grpo
    recipe: grpo
    setup: corral.regress.tiny:setup
    overrides: {eval.episodes: 0, lr: 5e-3}
    pass: {reward: 0.6, within_steps: 25}
  - name: lm_ppo
    recipe: lm_ppo
    setup: corral.regress.tiny:setup
    overrides: {eval.episodes: 0, lr: 5e-3, group_size: 8}
    pass: {reward: 0.6, within_steps: 25}
  - name: sft
    recipe: sft
    setup: corral.regress.tiny:setup_demonstrations
    overrides: {eval: {episodes: 0, metric: reward}, lr: 5e-3}
    pass: {reward: 0.6, within_steps: 200}
