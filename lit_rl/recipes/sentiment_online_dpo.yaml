# Continue real IMDB reviews positively, with DPO on the best and the worst of four fresh samples.
model:
  class_path: OnlineDPO
  init_args:
    policy: distilbert/distilgpt2
    reward:
      class_path: Classifier
      init_args:
        model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
        label: positive
        name: positive
    sampling:
      max_new_tokens: 16
    group_size: 4
    beta: 0.1
    lr: 6.0e-5
    scheduler: linear
data:
  class_path: IMDBDataModule
  init_args:
    batch_size: 8
    max_validation_rows: 128
trainer:
  default_root_dir: runs/sentiment_online_dpo
  max_steps: 28
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  check_val_every_n_epoch: null
  val_check_interval: 28
