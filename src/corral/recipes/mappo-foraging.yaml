# Two agents gather food that neither can lift alone. It needs lbforaging.
algorithm: ppo
env:
  id: lbforaging:Foraging-8x8-2p-2f-coop-v3
  num_envs: 32
critic: central
share_parameters: true
stop:
  steps: 500_000
eval:
  every_steps: 100_000
  episodes: 50
  deterministic: false
model:
  hidden: [128, 128]
  activation: relu
rollout_steps: 64
epochs: 4
minibatch_size: 512
lr: {start: 1e-3, end: 0}
gamma: 0.97
entropy_coef: 0.01
gae_lambda: 0.95
clip: 0.2
