# Push a cube to a goal with a robot arm, and keep it there (ManiSkill's PushCube-v1). Needs the robot extra.
algorithm: ppo
env:
  id: PushCube-v1
  num_envs: 8
  partial_resets: false  # If success ended the episode, nothing would teach it to stop pushing.
workers:
  count: 2
stop:
  steps: 400_000
eval:
  metric: success_at_end
  every_steps: 50_000
  episodes: 20
model:
  log_std: -0.5
  hidden: [256, 256]
lr: {start: 5e-4, end: 0}
gamma: 0.8
gae_lambda: 0.9
rollout_steps: 100
minibatch_size: 200
epochs: 8
target_kl: 0.1
clip: 0.2
