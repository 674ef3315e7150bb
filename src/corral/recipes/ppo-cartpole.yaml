# Balance a pole on a cart (CartPole-v1), in seconds.
algorithm: ppo
env: CartPole-v1
stop:
  steps: 98_000
eval:
  every_steps: 10_000
lr: {start: 1e-3, end: 0}
