# Reach a goal in a maze from a sparse reward (PointMaze_UMaze-v3), with hindsight. Needs gymnasium-robotics.
algorithm: sac
env:
  id: gymnasium_robotics:PointMaze_UMaze-v3
  kwargs: {continuing_task: false}
  num_envs: 4
model:
  hidden: [64, 64]
replay:
  hindsight: true
  n_step: 3
stop:
  steps: 60_000
eval:
  metric: success_once
  every_steps: 10_000
  episodes: 20
lr: {start: 2e-3, end: 0}
gamma: 0.98
tau: 0.02
entropy_coef: 0.01
minibatch_size: 128
updates_per_step: 0.5
