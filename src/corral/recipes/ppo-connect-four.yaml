# Learn Connect Four by self-play, in two worker processes.
algorithm: ppo
env:
  id: connect_four_v3
  num_envs: 128
workers: 2
share_parameters: true
self_play:
  enabled: true
  every_steps: 100_000
  past_share: 0.3
stop:
  steps: 10_000_000
eval:
  every_steps: 500_000
  episodes: 400
  num_envs: 50
model:
  hidden: [256, 256]
  activation: relu
  convolutions: []
normalize_observations: false
normalize_rewards: false
rollout_steps: 32
epochs: 3
minibatch_size: 512
lr: {start: 1e-3, end: 0}
gamma: 1
gae_lambda: 0.8
entropy_coef: {start: 0.05, end: 0.02}
