# Train a second scorer on pairs of replies to one tweet, to judge tweets_ppo with. Needs --data.train.
model:
  class_path: RewardModel
  init_args:
    backbone: sentence-transformers/all-MiniLM-L6-v2
    reads: completion  # both replies of a pair have the same tweet
    lr: 5.0e-5
    scheduler: linear
data:
  class_path: TweetsDataModule
  init_args:
    threshold: 1
    pairs: true
    batch_size: 16
    max_length: 128
trainer:
  default_root_dir: runs/tweets_judge
  max_steps: 150
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  check_val_every_n_epoch: null
  val_check_interval: 150
