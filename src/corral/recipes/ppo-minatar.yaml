# Play MinAtar's Breakout, or another of its games with env.kwargs.game. It needs minatar.
algorithm: ppo
env:
  id: minatar.gym:BaseEnv
  kwargs: {game: breakout, use_minimal_action_set: true}
  num_envs: 32
  wrappers: [FlattenObservation]
model: {hidden: [128, 128], activation: relu}
normalize_observations: false
rollout_steps: 128
epochs: 4
minibatch_size: 512
lr: {start: 2e-3}
entropy_coef: 0.01
stop.steps: 3_000_000
eval: {every_steps: 250_000, max_episode_steps: 5_000}
gae_lambda: 0.95
clip: 0.2
