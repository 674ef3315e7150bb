# The same task as grpo-arithmetic, with PPO and a value head. Needs the llm extra.
extends: grpo-arithmetic
algorithm: lm_ppo
stop:
  steps: 20
eval:
  every_steps: 10
