# Teach a model that sees to count the red circles in a picture, with GRPO. The pictures are drawn as it starts.
model:
  class_path: GRPO
  init_args:
    policy: HuggingFaceTB/SmolVLM-256M-Instruct
    processor_kwargs:  # One tile of 256 pixels, which takes 16 tokens.
      do_image_splitting: false
      size: {longest_edge: 256}
      max_image_size: {longest_edge: 256}
      image_seq_len: 16
    reward: lit_rl.datamodules.right_count
    sampling:
      max_new_tokens: 3
      stop: [" red"]
    eval_sampling:
      temperature: 0
    group_size: 16
    kl_coef: 0
    lr: 2.0e-5
    scheduler: linear
data:
  class_path: ShapesDataModule
trainer:
  default_root_dir: runs/count_shapes
  max_steps: 30
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  check_val_every_n_epoch: null
  val_check_interval: 30
