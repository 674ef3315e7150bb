# Pick a cube up and hold it at a goal (ManiSkill's PickCube-v1). Needs the robot extra.
extends: ppo-pushcube
env:
  id: PickCube-v1
  partial_resets: true
  bootstrap_on_success: true
stop:
  steps: 10_000_000
  reward: 0.95
eval:
  metric: success_once
  every_steps: 100_000
lr: 3e-4
rollout_steps: 200
minibatch_size: 400
