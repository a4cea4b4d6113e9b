# Tune distilgpt2 on preference pairs, with DPO. Needs --data.train, with `chosen` and `rejected`.
model:
  class_path: DPO
  init_args:
    policy: distilbert/distilgpt2
    lr: 1.0e-5
    micro_batch_size: 4
data:
  class_path: TextDataModule
  init_args:
    batch_size: 8
    max_prompt_length: 64
    max_length: 384
    validation_fraction: 0.1
trainer:
  default_root_dir: runs/preferences_dpo
  max_steps: 25
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  check_val_every_n_epoch: null
  val_check_interval: 100
