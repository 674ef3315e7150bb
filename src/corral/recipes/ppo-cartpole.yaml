# Balance a pole on a cart (CartPole-v1), in seconds.
algorithm: ppo
env: CartPole-v1
stop:
  steps: 98_000
eval:
  every_steps: 25_000
lr: {start: 3e-3, end: 0}
minibatch_size: 256
epochs: 5
entropy_coef: 0.01
gae_lambda: 0.95
clip: 0.2
