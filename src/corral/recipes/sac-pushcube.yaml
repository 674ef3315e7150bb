# Push a cube to a goal, from few steps (ManiSkill's PushCube-v1). Needs the robot extra.
algorithm: sac
env:
  id: PushCube-v1
  num_envs: 4
  bootstrap_on_success: true
workers:
  count: 2
stop:
  steps: 500_000
  reward: 0.95
eval:
  metric: success_once
  episodes: 20
gamma: 0.8
tau: 0.01
warmup_steps: 4_000
updates_per_step: 0.5
