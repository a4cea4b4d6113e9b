# Teach distilgpt2 to continue film reviews positively, with RLOO. Needs no data set.
model:
  class_path: RLOO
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
    eval_samples: 8
    group_size: 4
    prefix_stride: 2  # the classifier also scores the text after every second token
    lr: 5.0e-5
    scheduler: linear
    kl_coef: 0.05
data:
  class_path: TextDataModule
  init_args:
    batch_size: 4
    train: [
      "The film", "This movie", "The story", "The plot", "The acting", "The director", "The script",
      "The ending", "The cast", "The first half", "The second act", "The opening scene",
      "The final scene", "The main character", "The lead actor", "The lead actress", "The dialogue",
      "The soundtrack", "The camera work", "The pacing", "The editing", "The sequel", "The remake",
      "The screenplay", "The villain", "The supporting cast", "The special effects",
      "The last twenty minutes", "The whole thing", "The characters are", "The performances were",
      "The music is", "The jokes are", "The action scenes", "The love story", "The costumes and sets",
      "I watched this", "I saw this film", "I rented this movie", "I went to see it",
      "I thought the film was", "I found the story", "I expected it to be", "I have seen this twice",
      "I read the book first", "I remember watching this", "I would say that it",
      "I left the cinema feeling", "We saw it last night", "We watched it on Sunday",
      "My friends and I", "My wife thought it was", "My first impression was", "In my opinion",
      "In the end", "In this film", "At first the movie", "After the first hour", "After watching it",
      "By the end", "From the first scene", "For a thriller, it", "For a low-budget film",
      "As a comedy, it", "As a fan of the book", "Overall, the movie", "All in all", "To be honest",
      "Compared with the original", "Like most sequels", "Having seen the trailer",
      "When the credits rolled", "When I first saw it", "If you watch this", "It is a film that",
      "It was a movie about", "It tells the story of", "This is a story about", "This documentary",
      "This adaptation is", "This horror film", "This version of the tale", "Her performance",
      "His new film", "What struck me was", "One thing about this movie"
    ]
    validation: [
      "The picture", "The narrative", "The cinematography is", "The leading man", "The middle section",
      "The twist at the end", "The animation", "The writing in this film",
      "I caught this on television", "I felt that the movie", "We bought the DVD",
      "My brother said it was", "On the whole", "Before the film started", "As a drama, it",
      "Looking back, the film", "This western", "This musical is", "Their latest movie",
      "It is the kind of movie"
    ]
trainer:
  default_root_dir: runs/quickstart
  max_steps: 56
  gradient_clip_val: 1.0
  num_sanity_val_steps: -1
  check_val_every_n_epoch: null
  val_check_interval: 56
