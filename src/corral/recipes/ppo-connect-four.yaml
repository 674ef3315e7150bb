# Learn Connect Four by self-play.
algorithm: ppo
env:
  id: connect_four_v3
  num_envs: 128
share_parameters: true
self_play:
  enabled: true
  every_steps: 100_000
  past_share: 0.1
stop:
  steps: 2_500_000
eval:
  every_steps: 500_000
  episodes: 400
  num_envs: 50
model:
  convolutions: [[128, 4, 1]]  # Every line of four lies within one window.
  image_features: 128
  hidden: [64]
  activation: relu
normalize_observations: false
normalize_rewards: false
rollout_steps: 32
epochs: 2
minibatch_size: 256
lr: {start: 2e-3, end: 0}
gamma: 0.7
gae_lambda: 0.5
entropy_coef: {start: 0.25, end: 0.15}  # With less, self-play narrows to a few openings and misses plain threats.
clip: 0.2
