# Rejection sampling: imitate the most positive continuations. Needs --data.train, from `predict --min_reward`.
model:
  class_path: SFT
  init_args:
    policy: distilbert/distilgpt2
    lr: 6.0e-5
    scheduler: linear
data:
  class_path: TextDataModule
  init_args:
    batch_size: 16
    validation_fraction: 0.1
trainer:
  default_root_dir: runs/sentiment_sft
  max_steps: 28
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  check_val_every_n_epoch: null
  val_check_interval: 28
