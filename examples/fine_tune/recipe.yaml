# Teach a small model to answer correctly and briefly: corral train examples/fine_tune/recipe.yaml
algorithm: grpo
name: brief
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: questions.csv
  prompt_column: question
  chat: true
  holdout: 8
rewards: [rewards.py:right_and_brief]
prompts_per_step: 4
max_new_tokens: 12
lr: 1e-5
stop:
  steps: 8
eval:
  at_start: true
