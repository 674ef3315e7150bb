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
  activation: elu
  log_std: -1
lr: {start: 5e-4, end: 0}
gamma: 0.97
gae_lambda: 0.85
entropy_coef: 0.003
minibatch_size: 128
epochs: 10
clip: 0.2
