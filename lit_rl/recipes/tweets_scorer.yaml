# Train RoBERTa to tell which replies get likes. Step 2 of 3. Needs --data.train, with `reply_likes` too.
model:
  class_path: RewardModel
  init_args:
    backbone: distilbert/distilroberta-base  # published: FacebookAI/roberta-base
    lr: 3.0e-5
data:
  class_path: TweetsDataModule
  init_args:
    threshold: 1  # published: 5
    batch_size: 32
    max_length: 128
trainer:
  default_root_dir: runs/tweets_scorer
  max_steps: 100
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  check_val_every_n_epoch: null
  val_check_interval: 100
