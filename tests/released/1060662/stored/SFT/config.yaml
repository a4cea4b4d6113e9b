# lit_rl config, format 1
# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: false
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 2
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: SFT
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lit_rl.SFT
  init_args:
    policy:
      class_path: tests.formats.write.policy
    reward: null
    tokenizer:
      class_path: tests.formats.write.tokenizer
    chat_template: null
    chat_template_kwargs: null
    sampling:
      max_new_tokens: 4
      min_new_tokens: 0
      max_length_ratio: null
      temperature: 1.0
      top_k: null
      top_p: 1.0
      exploration: 0.0
      stop: null
      num_beams: 1
      no_repeat_ngram_size: 0
      keep_stop: false
    eval_sampling: null
    eval_samples: 1
    lora:
      r: 1
    quantize: null
    dtype: null
    freeze_encoder: false
    activation_checkpointing: false
    cuda_graphs: false
    trust_remote_code: false
    lr: 0.01
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 0.001
        betas:
        - 0.9
        - 0.999
        eps: 1.0e-08
        weight_decay: 0.1
        amsgrad: false
        maximize: false
        foreach: null
        capturable: false
        differentiable: false
        fused: null
    scheduler: null
    warmup_steps: 0
    micro_batch_size: null
    micro_batch_tokens: null
data:
  class_path: lit_rl.datamodules.TextDataModule
  init_args:
    train:
    - prompt: a
      completion: ' dog'
      reward: 0.5714285714285714
    - prompt: so
      completion: ' it goes on'
      reward: 1.5714285714285714
    - prompt: one two
      completion: ' three'
      reward: 0.8571428571428571
    - prompt: zebra
      completion: s run
      reward: 0.7142857142857143
    validation: null
    test: null
    weights: null
    predict: null
    batch_size: 2
    max_prompt_length: null
    max_length: null
    truncation_side: left
    add_special_tokens: null
    prompt_template: null
    as_chat: false
    system_prompt: hi
    columns: null
    scorer: null
    validation_fraction: 0.0
    max_train_rows: null
    max_validation_rows: null
    shuffle: true
    seed: 0
    encoding: utf-8
    delimiter: null
ckpt_path: null
checkpoint:
  every_n_steps: null
  every_minutes: 10
  monitor: null
  mode: null
health:
  window: 5
  max_kl: 1.0
  stop: false
  ignore: null
samples:
  every_n_steps: 1
  max_samples: 16
  max_validation_samples: 256
  show: 5
