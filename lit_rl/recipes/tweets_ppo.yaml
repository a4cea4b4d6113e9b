# Tune the reply model against the scorer, with PPO. Step 3 of 3. Needs --data.train, and both exports.
model:
  class_path: PPO
  init_args:
    policy: runs/tweets_sft/export
    reward:
      - class_path: UnfinishedPenalty
        init_args: {weight: 0.07}  # two standard deviations of the scores
      - class_path: Classifier  # last, so that --model.reward.model changes it
        init_args: {model: runs/tweets_scorer/export, name: likes}
    sampling:
      max_new_tokens: 32
    eval_samples: 2
    update_epochs: 1
    lr: 4.0e-5
    gae_lambda: 1.0
    kl_coef: 0.003  # The scores have a standard deviation of about 0.035.
data:
  class_path: TweetsDataModule
  init_args:
    batch_size: 32
    max_prompt_length: 96
    max_validation_rows: 128
trainer:
  default_root_dir: runs/tweets_ppo
  max_steps: 36
  gradient_clip_val: 1.0
  num_sanity_val_steps: -1
  check_val_every_n_epoch: null
  val_check_interval: 36
