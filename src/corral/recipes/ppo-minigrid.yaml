# Find the goal in MiniGrid's empty room, from a random start. It needs minigrid.
algorithm: ppo
env:
  id: minigrid:MiniGrid-Empty-Random-6x6-v0
  wrappers: [minigrid.wrappers:ImgObsWrapper, FlattenObservation]
rollout_steps: 128
lr: {start: 1e-3}
entropy_coef: 0.01
stop.steps: 150_000
gae_lambda: 0.95
minibatch_size: 64
epochs: 10
clip: 0.2
