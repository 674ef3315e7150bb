# Make a cheetah run (HalfCheetah-v5), from the fewest steps. Needs the mujoco extra.
algorithm: td7
env:
  id: HalfCheetah-v5
  num_envs: 4
model:  # Half the paper's widths take a quarter of the time.
  hidden: [128, 128]
  embedding: 128
stop:
  steps: 300_000
eval:
  every_steps: 20_000
  episodes: 5
lr: {start: 1e-3, end: 1e-4}
