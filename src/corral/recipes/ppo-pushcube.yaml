# Push a cube to a goal with a robot arm (ManiSkill's PushCube-v1). Needs the robot extra.
algorithm: ppo
env:
  id: PushCube-v1
  num_envs: 8
  bootstrap_on_success: true
workers:
  count: 2
stop:
  steps: 2_000_000
  reward: 0.95
eval:
  metric: success_once
  every_steps: 25_000
  episodes: 20
model:
  hidden: [256, 256]
gamma: 0.8
gae_lambda: 0.9
rollout_steps: 100
minibatch_size: 200
epochs: 8
target_kl: 0.1
