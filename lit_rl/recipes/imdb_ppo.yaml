# Continue real IMDB reviews positively, with PPO and a value head.
model:
  class_path: PPO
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
    update_epochs: 1
    lr: 4.0e-5
    head_lr: 5.0e-4
    gae_lambda: 1.0
    kl_coef: 0.04
data:
  class_path: IMDBDataModule
  init_args:
    batch_size: 32
trainer:
  default_root_dir: runs/imdb_ppo
  max_steps: 40
  gradient_clip_val: 1.0
  num_sanity_val_steps: -1
  check_val_every_n_epoch: null
  val_check_interval: 40
