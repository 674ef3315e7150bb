# Balance a pole on a cart (CartPole-v1), from replay.
algorithm: dqn
env: CartPole-v1
model:
  hidden: [64, 64]
  layer_norm: true  # without it, most runs lose the pole again after learning to hold it
stop:
  steps: 50_000
eval:
  every_steps: 10_000
  episodes: 20
lr: {start: 2e-3, end: 0}
