# Balance a pole on a cart (CartPole-v1), from replay.
algorithm: dqn
env: CartPole-v1
model:
  hidden: [64, 64]
  dueling: true
replay:
  n_step: 5
normalize_observations: false
stop:
  steps: 50_000
eval:
  every_steps: 10_000
  episodes: 20
lr: {start: 2e-3, end: 0}
gamma: 0.995  # far enough to see the cart drift off the track
