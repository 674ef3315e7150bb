# Learn tic-tac-toe by self-play.
algorithm: ppo
env:
  id: tictactoe_v3
  num_envs: 64
share_parameters: true
self_play: true
stop:
  steps: 600_000
eval:
  every_steps: 100_000
  episodes: 200
model:
  hidden: [128, 128]
  activation: relu
  convolutions: []
normalize_observations: false
normalize_rewards: false
rollout_steps: 32
epochs: 4
minibatch_size: 256
lr: {start: 2e-3, end: 0}
gamma: 1
gae_lambda: 0.8
entropy_coef: {start: 0.4, end: 0.15}  # With less, some seeds never learn to answer a rare opening.
clip: 0.2
