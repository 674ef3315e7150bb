# Swing a pendulum upright (Pendulum-v1), with continuous actions.
algorithm: ppo
env: Pendulum-v1
stop:
  steps: 150_000
eval:
  every_steps: 50_000
model:
  activation: relu
  log_std: 0
normalize_observations: false
lr: {start: 2e-3, end: 0}
gamma: 0.95
gae_lambda: 0.9
minibatch_size: 256
epochs: 10
clip: 0.2
