# Say whether some APIs answer a query, with QLoRA. Needs --data.train, with `query`, `apis` and `pseudo_label`.
model:
  class_path: SFT
  init_args:
    policy: google/flan-t5-small
    quantize: nf4
    lora: {r: 32, lora_alpha: 32}
    lr: 1.0e-3  # 5.0e-4 for decoder-only models
    scheduler: cosine
data:
  class_path: APIPromptsDataModule
  init_args:
    target: single_token
    batch_size: 8
trainer:
  default_root_dir: runs/api_qlora
  max_steps: 700
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  check_val_every_n_epoch: null
  val_check_interval: 350
