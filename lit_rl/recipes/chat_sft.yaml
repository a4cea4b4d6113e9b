# Fine-tune a small chat model on your transcripts. Needs --data.train, with a `messages` column.
model:
  class_path: SFT
  init_args:
    policy: HuggingFaceTB/SmolLM2-135M-Instruct
    lora: {r: 16, lora_alpha: 32}
    lr: 5.0e-4
    micro_batch_size: 2
data:
  class_path: TextDataModule
  init_args:
    batch_size: 4
    max_length: 512
    truncation_side: right
    validation_fraction: 0.05
    max_validation_rows: 50
trainer:
  default_root_dir: runs/chat_sft
  max_steps: 25
  gradient_clip_val: 1.0
  num_sanity_val_steps: -1
  check_val_every_n_epoch: null
  val_check_interval: 100
