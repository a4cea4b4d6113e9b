# Train a reward model on pairs of review continuations. Needs --data.train, from `predict --pairs`.
model:
  class_path: RewardModel
  init_args:
    backbone: distilbert/distilroberta-base
    reads: joined
    lr: 5.0e-5
    scheduler: linear
    warmup_steps: 0.1
data:
  class_path: TextDataModule
  init_args:
    batch_size: 16
    validation_fraction: 0.1
trainer:
  default_root_dir: runs/sentiment_reward
  max_steps: 60
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  check_val_every_n_epoch: null
  val_check_interval: 60
