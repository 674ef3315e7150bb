# Grade-school word problems (GSM8K) with GRPO, on a 0.5B model. Needs the llm extra, and wants a GPU.
algorithm: grpo
model:
  name: Qwen/Qwen2.5-0.5B-Instruct
  bf16: true
data:
  path: openai/gsm8k
  subset: main
  holdout: 500
  prompt_column: question
  system_prompt: Work through the problem, then give the final number in \boxed{}.
rewards: [math_answer]
prompts_per_step: 16
group_size: 8
max_new_tokens: 512
lr: 2e-6
micro_batch_tokens: 8192
generation_tokens: 131_072
stop:
  steps: 500
eval:
  at_start: true
  every_steps: 50
  episodes: 200
