# Two agents reach a landmark, and hide which from an adversary (MPE).
algorithm: maddpg
env:
  id: simple_adversary_v3
  num_envs: 16
stop:
  steps: 100_000
eval:
  every_steps: 20_000
  episodes: 50
  metric: return_agent
replay:
  n_step: 3
lr: 2e-3
tau: 0.02
updates_per_step: 0.1
