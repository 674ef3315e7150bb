# Balance a pole on a cart (CartPole-v1), from replay.
algorithm: dqn
env: CartPole-v1
stop:
  steps: 99_000
eval:
  every_steps: 5_000
  episodes: 20
lr: {start: 1e-3, end: 0}
