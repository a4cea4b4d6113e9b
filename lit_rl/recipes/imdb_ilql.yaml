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
      min_new_tokens: 16  # or strong guidance stops mid-sentence as soon as the text is positive
      top_k: 20
    freeze_policy: true
    lm_weight: 0
    cql_weight: 0.002
    guidance: 20
    eval_guidance: [0]
    lr: 1.0e-3
data:
  class_path: IMDBDataModule
  init_args:
    scorer: *positive
    max_words: 16
    max_train_rows: 6000
    batch_size: 16
trainer:
  default_root_dir: runs/imdb_ilql
  max_steps: 750
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  check_val_every_n_epoch: null
  val_check_interval: 750
