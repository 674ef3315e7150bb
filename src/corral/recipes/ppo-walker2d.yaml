# Make a two-legged robot walk (Walker2d-v5). Needs the mujoco extra.
algorithm: ppo
env: Walker2d-v5
stop:
  steps: 999_424
eval:
  every_steps: 100_000
  episodes: 5
model:
  hidden: [128, 128]
  activation: elu
  layer_norm: true
  log_std: -1
lr: {start: 5e-4, end: 0}
minibatch_size: 128
gae_lambda: 0.95
epochs: 10
clip: 0.2
