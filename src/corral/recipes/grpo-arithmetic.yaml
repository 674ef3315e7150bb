# Teach SmolLM2-135M to add two numbers and stop, with GRPO, in minutes on a CPU. Needs the llm extra.
algorithm: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: corral.language.arithmetic:problems
  system_prompt: Be brief.
  holdout: 132
rewards: [corral.language.arithmetic:solved]
prompts_per_step: 4
group_size: 8
max_new_tokens: 12
lr: {start: 1e-5, end: 0}
stop:
  steps: 30
eval:
  at_start: true
  every_steps: 15
  samples: 2
