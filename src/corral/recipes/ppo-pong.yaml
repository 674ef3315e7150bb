# Pong from stacks of 84x84 frames with the Nature network, in hours on a CPU.
algorithm: ppo
env:
  id: ALE/Pong-v5
  kwargs: {repeat_action_probability: 0}
model:
  hidden: []
stop:
  steps: 5_000_000
  reward: 20
eval:
  every_steps: 250_000
  episodes: 20  # With fewer, a few lucky games end the run early.
rollout_steps: 128
minibatch_size: 256
epochs: 4
lr: {start: 2.5e-4, end: 0}
clip: 0.1
entropy_coef: 0.01
clip_rewards: true
normalize_rewards: false
gae_lambda: 0.95
