# Three agents cover three landmarks without colliding (MPE), with one actor and a central critic.
algorithm: ppo
env:
  id: simple_spread_v4
  num_envs: 256
critic: central
share_parameters: true
stop:
  steps: 3_000_000
eval:
  every_steps: 500_000
  episodes: 50
model:
  hidden: [128, 128]
  activation: relu
rollout_steps: 25
epochs: 4
minibatch_size: 1024
lr: {start: 2e-3, end: 0}
gamma: 0.95
gae_lambda: 0.9
entropy_coef: 0.01
clip: 0.2
