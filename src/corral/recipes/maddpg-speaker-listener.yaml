# A speaker learns to tell a listener which landmark to go to (MPE).
algorithm: maddpg
env:
  id: simple_speaker_listener_v4
  num_envs: 16
stop:
  steps: 200_000
eval:
  every_steps: 40_000
  episodes: 50
replay:
  n_step: 3
lr: 2e-3
tau: 0.02
updates_per_step: 0.1
output_penalty: 0.01  # Keeps the speaker from settling on one word for two landmarks.
