# Find shortest paths from random walks, with ILQL. Downloads nothing.
model:
  class_path: ILQL
  init_args:
    policy:
      class_path: lit_rl.datamodules.walk_policy
      init_args: {layers: 1, width: 64}  # a larger model memorises whole walks, and joins them up less well
    tokenizer:
      class_path: lit_rl.datamodules.walk_tokenizer
    sampling:
      max_new_tokens: 9
      top_k: 20
    eval_samples: 8
    guidance: 100
    eval_guidance: [0, 1, 10]
    tau: 0.9
    cql_weight: 0.01
    target_rate: 0.5
    lr: 2.0e-3
data:
  class_path: RandomWalksDataModule
trainer:
  default_root_dir: runs/randomwalks_ilql
  max_steps: 400
  gradient_clip_val: 1.0
  num_sanity_val_steps: -1
  check_val_every_n_epoch: null
  val_check_interval: 100
