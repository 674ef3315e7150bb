# Make a one-legged robot hop (Hopper-v5). Needs the mujoco extra.
algorithm: ppo
env: Hopper-v5
stop:
  steps: 999_424
eval:
  every_steps: 100_000
  episodes: 5
model:
  log_std: -0.5
  activation: elu
  critic_hidden: [128, 128]
lr: {start: 1e-3, end: 0}
gae_lambda: 0.9
entropy_coef: 0.01  # with less noise, it learns to stand still, or a gait that falls
rollout_steps: 512
minibatch_size: 256
epochs: 10
clip: 0.2
