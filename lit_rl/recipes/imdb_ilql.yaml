# Steer a frozen distilgpt2 towards positive reviews, from logged reviews of both kinds, with ILQL.
model:
  class_path: ILQL
  init_args:
    policy: distilbert/distilgpt2
    reward: &positive
      class_path: Classifier
      init_args:
        model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
        label: positive
        name: positive
    sampling:
      max_new_tokens: 16
      top_k: 20
    freeze_policy: true
    lm_weight: 0
    cql_weight: 0.01
    target_rate: 0.5
    guidance: 8
    eval_guidance: [0]
    lr: 2.0e-3
    scheduler:
      class_path: torch.optim.lr_scheduler.CosineAnnealingLR
      init_args:
        T_max: 420  # keep this equal to max_steps
data:
  class_path: IMDBDataModule
  init_args:
    scorer: *positive
    max_words: 16
    max_train_rows: 10000
    batch_size: 48
trainer:
  default_root_dir: runs/imdb_ilql
  max_steps: 420
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  check_val_every_n_epoch: null
  val_check_interval: 420
