# Teach SmolLM2-135M to multiply with a tool: a few demonstrations, and then GRPO. Needs the llm extra.
algorithm: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: corral.language.calculator:problems
  system_prompt: Be brief.
  holdout: 132
tools: [corral.language.calculator:multiply]
rewards: [corral.language.arithmetic:solved]
warm_start:
  path: corral.language.calculator:demonstrations
  steps: 10
  prompts_per_step: 2
  lr: 1e-4
prompts_per_step: 4
group_size: 6
max_turns: 2
max_new_tokens: 96
lr: {start: 1e-5, end: 0}
stop:
  steps: 20
eval:
  at_start: true
  every_steps: 10
  samples: 1
