# Two agents find the payoff of 8 that needs them both, and pass up the safe 7.
algorithm: maddpg
env: two_step
stop:
  steps: 20_000
eval:
  every_steps: 5_000
  episodes: 1
