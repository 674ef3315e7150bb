# A speaker tells a listener which landmark to reach (MPE), with central critics.
algorithm: ppo
env:
  id: simple_speaker_listener_v4
  num_envs: 128
critic: central
stop:
  steps: 1_000_000
eval:
  every_steps: 250_000
  episodes: 50
model:
  activation: relu
rollout_steps: 25
epochs: 4
minibatch_size: 512
lr: {start: 2e-3, end: 0}
gamma: 0.95
gae_lambda: 0.9
entropy_coef: 0.01
clip: 0.2
