# Pong from stacks of 84x84 frames with double, dueling, 3-step DQN, in hours on a CPU.
algorithm: dqn
env:
  id: ALE/Pong-v5
  num_envs: 4
  kwargs: {repeat_action_probability: 0}
model:
  hidden: []
  dueling: true
replay:
  n_step: 3
normalize_observations: false
stop:
  steps: 2_000_000
  reward: 20
eval:
  every_steps: 100_000
  episodes: 20  # With fewer, a few lucky games end the run early.
checkpoint:
  every_seconds: 300
lr: 1e-4
minibatch_size: 32
warmup_steps: 10_000
target_every_updates: 250
epsilon: {start: 1, end: 0.01, steps: 100_000}
clip_rewards: true
