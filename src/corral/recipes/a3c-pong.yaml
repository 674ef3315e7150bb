# Pong from 42x42 pixels with an LSTM and asynchronous workers, in hours on a CPU.
algorithm: a3c
env:
  id: ALE/Pong-v5
  num_envs: 8
  kwargs: {repeat_action_probability: 0, img_height: 42, img_width: 42, stack_num: 1, num_threads: 1}
model:
  convolutions: [[32, 3, 2, 1], [32, 3, 2, 1], [32, 3, 2, 1], [32, 3, 2, 1]]
  image_activation: elu
  image_features: null
  lstm: 256
  hidden: []
stop:
  steps: 5_000_000
  reward: 18
eval:
  every_steps: 500_000
  episodes: 20  # With fewer, a few lucky games end the run early.
report_steps: 10_000
lr: 7e-4
gae_lambda: 1
entropy_coef: 0.01
clip_rewards: true
normalize_rewards: false
max_grad_norm: 2
