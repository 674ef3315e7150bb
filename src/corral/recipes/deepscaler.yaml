# DeepScaleR's published settings: competition maths on a 1.5B model. For many GPUs; not reproduced.
algorithm: grpo
model:
  name: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
  bf16: true
  gradient_checkpointing: true
data:
  path: agentica-org/DeepScaleR-Preview-Dataset
  prompt_column: problem
  template: "{prompt} Let's think step by step and output the final answer within \\boxed{}."
  chat: true
  max_prompt_tokens: 1024
  holdout: 0.01
rewards:
  - name: math_answer
    kwargs: {boxed: true, after: </think>}
prompts_per_step: 128
minibatch_prompts: 64
group_size: [[0, 8], [1040, 16]]
max_new_tokens: [[0, 8192], [1040, 16384], [1520, 24576]]
temperature: 0.6
lr: 1e-6
kl_coef: 0.001
loss_average: token
micro_batch_tokens: 32_768
generation_tokens: 1_048_576
stop:
  steps: 1750  # An estimate, as is the step at which groups grow. The length schedule is the published one.
eval:
  episodes: 128
  samples: 8
