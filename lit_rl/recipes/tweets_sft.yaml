# Teach GPT-2 to reply to tweets. Step 1 of 3. Needs --data.train, with `main_tweet` and `reply`.
model:
  class_path: SFT
  init_args:
    policy: distilbert/distilgpt2  # published: openai-community/gpt2
    lr: 1.0e-4
    sampling:
      max_new_tokens: 32
data:
  class_path: TweetsDataModule
  init_args:
    batch_size: 16
    max_length: 128
    max_validation_rows: 128
trainer:
  default_root_dir: runs/tweets_sft
  max_steps: 80
  gradient_clip_val: 1.0
  num_sanity_val_steps: -1
  check_val_every_n_epoch: null
  val_check_interval: 80
