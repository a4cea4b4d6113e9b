# Train a reward model on preference pairs. Needs --data.train, with `chosen` and `rejected`.
model:
  class_path: RewardModel
  init_args:
    backbone: distilbert/distilroberta-base
    lr: 3.0e-5
    micro_batch_size: 8
data:
  class_path: TextDataModule
  init_args:
    batch_size: 8
    max_length: 128
    validation_fraction: 0.1
trainer:
  default_root_dir: runs/preferences_reward
  max_steps: 80
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  check_val_every_n_epoch: null
  val_check_interval: 100
