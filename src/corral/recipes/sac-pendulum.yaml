# Swing a pendulum upright (Pendulum-v1), from few steps.
algorithm: sac
env:
  id: Pendulum-v1
  num_envs: 4
model:
  hidden: [64, 64]
stop:
  steps: 15_000
eval:
  every_steps: 5_000
  episodes: 50  # fewer can miss the starts that a half-trained policy fails from
lr: {start: 4e-3, end: 0}
tau: 0.02
minibatch_size: 64
