# Balance a pole on a cart (CartPole-v1), with two asynchronous workers.
algorithm: a3c
env: CartPole-v1
stop:
  steps: 400_000
eval:
  every_steps: 40_000
lr: {start: 2e-3, end: 0}
