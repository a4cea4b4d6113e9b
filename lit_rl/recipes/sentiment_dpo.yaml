# Teach distilgpt2 to continue reviews positively, with DPO. Needs --data.train, from `predict --pairs`.
model:
  class_path: DPO
  init_args:
    policy: distilbert/distilgpt2
    beta: 0.1
    lr: 6.0e-5
    scheduler: linear
data:
  class_path: TextDataModule
  init_args:
    batch_size: 16
    validation_fraction: 0.1
trainer:
  default_root_dir: runs/sentiment_dpo
  max_steps: 30
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  check_val_every_n_epoch: null
  val_check_interval: 30
