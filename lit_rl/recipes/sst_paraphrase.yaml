# Paraphrase SST sentences for data augmentation: sample several, and keep those that pass every check.
model:
  class_path: RLOO
  init_args:
    policy: google/flan-t5-base
    freeze_encoder: true
    reward:
      - class_path: Product  # in a sum, a copy or a stutter can buy its failure back
        init_args:
          name: paraphrase
          factors:
            - class_path: NoCopy
            - class_path: NoRepeats
            - class_path: Pattern  # T5 writes <unk> for a character that it lacks, which would count as a new word
              init_args: {pattern: "^(?!.*<unk>)", name: no_unknown}
            - class_path: Entailment  # last, so that it reads only what has passed the rules
    sampling:  # Validation and predict sample too, because the likeliest single reply is often a copy.
      max_new_tokens: 48
      max_length_ratio: 1.1
      temperature: 0.85
      top_k: 50
    group_size: 8
    lr: 3.0e-4
    warmup_steps: 4
    kl_coef: 0.01
data:
  class_path: SSTDataModule
  init_args:
    prompt_template: "{prompt}\nWrite a sentence that has the same meaning."
    min_words: 6
    max_prompt_length: 44
    truncation_side: null  # leave longer sentences out, rather than rewrite half of one
    batch_size: 4
trainer:
  default_root_dir: runs/sst_paraphrase
  max_steps: 20  # Soon after, KL passes 8 nats with no gain in reward.
  gradient_clip_val: 1.0
  num_sanity_val_steps: -1
  check_val_every_n_epoch: null
  val_check_interval: 20
samples:
  max_validation_samples: 1000
