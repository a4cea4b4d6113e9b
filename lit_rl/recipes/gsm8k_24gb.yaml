# School maths on one 24 GB GPU: a 0.5B model with LoRA, with the settings that verl publishes.
# It has not run on a GPU. Its plan: lit-rl plan --config gsm8k_24gb --trainer.accelerator gpu --device_memory 24
model:
  class_path: GRPO
  init_args:
    policy: Qwen/Qwen2.5-0.5B-Instruct
    lora: {r: 32, lora_alpha: 32}
    lr: 3.0e-5
    dtype: bf16
    reward:
      - class_path: FinalAnswer
    sampling:
      max_new_tokens: 1024
    eval_sampling:
      temperature: 0
    group_size: 5
    average: token
    kl_coef: 0.001
    kl_estimator: k3
data:
  class_path: TextDataModule
  init_args:
    train: openai/gsm8k:main:train
    validation: openai/gsm8k:main:test
    columns: {prompt: question}
    system_prompt: 'Think step by step, and give the final answer after "####".'
    max_prompt_length: 512
    batch_size: 116
trainer:
  default_root_dir: runs/gsm8k_24gb
  devices: 1
  precision: bf16-mixed
  max_epochs: 1
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  check_val_every_n_epoch: null
  val_check_interval: 20
