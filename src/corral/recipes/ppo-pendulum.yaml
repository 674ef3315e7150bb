# Swing a pendulum upright (Pendulum-v1), with continuous actions.
algorithm: ppo
env: Pendulum-v1
stop:
  steps: 198_656
lr: {start: 1e-3, end: 0}
gamma: 0.95
model:
  log_std: 0
