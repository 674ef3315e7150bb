# Make a cheetah run (HalfCheetah-v5), from few steps. Needs the mujoco extra.
algorithm: sac
env:
  id: HalfCheetah-v5
  num_envs: 4
stop:
  steps: 150_000
eval:
  every_steps: 10_000
  episodes: 5
lr: 1e-3
tau: 0.01
warmup_steps: 5_000
