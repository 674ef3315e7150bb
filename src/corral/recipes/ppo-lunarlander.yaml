# Land on the moon (LunarLander-v3), from four stacked observations. It needs gymnasium[box2d].
algorithm: ppo
env:
  id: LunarLander-v3
  num_envs: 16
  wrappers:
    - {name: FrameStackObservation, kwargs: {stack_size: 4}}
minibatch_size: 256
gamma: 0.995
gae_lambda: 0.97
lr: {start: 1e-3}
entropy_coef: 0.01
stop.steps: 1_000_000
eval.every_steps: 100_000
epochs: 10
clip: 0.2
