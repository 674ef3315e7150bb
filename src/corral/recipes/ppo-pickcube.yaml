# Pick a cube up and hold it at a goal (ManiSkill's PickCube-v1). Needs the robot extra.
extends: ppo-pushcube
env: PickCube-v1
stop:
  steps: 10_000_000
eval:
  every_steps: 100_000
rollout_steps: 200
minibatch_size: 400
