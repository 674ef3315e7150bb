# Three agents cover three landmarks without colliding (MPE).
algorithm: maddpg
env:
  id: simple_spread_v4
  num_envs: 64
share_parameters: true
stop:
  steps: 800_000
eval:
  every_steps: 100_000
  episodes: 50
model:
  hidden: [128, 128]
replay:
  n_step: 5
lr: {start: 2e-3, end: 0}
critic_lr: {start: 3e-3, end: 3e-4}
tau: 0.02
updates_per_step: 0.03
