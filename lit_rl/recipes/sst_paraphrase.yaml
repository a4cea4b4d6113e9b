# Paraphrase SST sentences for data augmentation, with REINFORCE on an encoder-decoder model.
model:
  class_path: REINFORCE
  init_args:
    policy: google/flan-t5-small  # published: facebook/bart-base, with prompt_template "{prompt}"
    freeze_encoder: true
    reward:
      - class_path: EmbeddingSimilarity
      - class_path: Coverage
        init_args: {weight: 0.7}
      - class_path: LabelConsistency
        init_args: {weight: 0.8}
      - class_path: CopyPenalty
        init_args: {weight: 1.3}
      - class_path: Entailment  # a copy earns all of this, so CopyPenalty must outweigh it
        init_args: {weight: 0.8}
      - class_path: NgramOverlap  # without it the best reply is barely not a copy, and the greedy one often is
        init_args: {weight: -0.35}
    sampling:
      max_new_tokens: 64
      min_new_tokens: 3
      max_length_ratio: 1.3
      no_repeat_ngram_size: 3
      temperature: 0.7
      top_k: 200
    eval_sampling:
      temperature: 0
    group_size: 4
    lr: 4.0e-4
    scheduler: cosine
    kl_coef: 0.01
    kl_estimator: k1
data:
  class_path: SSTDataModule
  init_args:
    prompt_template: "Paraphrase this sentence: {prompt}"
    min_words: 6
    max_prompt_length: 40
    truncation_side: null  # leave longer sentences out, rather than rewrite half of one
    batch_size: 8
trainer:
  default_root_dir: runs/sst_paraphrase
  max_steps: 80
  gradient_clip_val: 1.0
  num_sanity_val_steps: -1
  check_val_every_n_epoch: null
  val_check_interval: 80
samples:
  max_validation_samples: 1000
