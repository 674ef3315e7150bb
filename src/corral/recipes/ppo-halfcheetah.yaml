# Make a simulated cheetah run (HalfCheetah-v5). Needs the mujoco extra.
algorithm: ppo
env: HalfCheetah-v5
stop:
  steps: 999_424
eval:
  every_steps: 100_000
  episodes: 5
model:
  hidden: [128, 128]
  activation: relu
  log_std: -1.5
lr: {start: 3e-4, end: 0}
gamma: 0.98
gae_lambda: 0.92
minibatch_size: 128
