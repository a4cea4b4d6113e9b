site_name: lit_rl
theme: readthedocs
markdown_extensions: [tables, fenced_code]
validation:
  omitted_files: warn
  anchors: warn
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            heading_level: 3
            members: false
            docstring_options: {warnings: false}
nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/reasoning.md
      - guides/agents.md
      - guides/scaling.md
  - Algorithms:
      - algorithms/online.md
      - algorithms/ppo.md
      - algorithms/grpo.md
      - algorithms/rloo.md
      - algorithms/reinforce.md
      - algorithms/distill.md
      - algorithms/ilql.md
      - algorithms/sft.md
      - algorithms/dpo.md
      - algorithms/online-dpo.md
      - algorithms/kto.md
      - algorithms/reward-model.md
  - models.md
  - data.md
  - chats.md
  - images.md
  - rewards.md
  - judges.md
  - episodes.md
  - tools.md
  - own-agent.md
  - command-line.md
  - compare.md
  - sharing.md
  - Recipes:
      - recipes/index.md
      - recipes/sentiment.md
      - recipes/random-walks.md
      - recipes/chat.md
      - recipes/agents.md
      - recipes/tweets.md
      - recipes/paraphrase.md
      - recipes/api.md
      - recipes/gsm8k.md
      - recipes/reasoning.md
      - recipes/shapes.md
  - extending.md
  - devices.md
  - engines.md
  - gpu.md
  - speed.md
  - against-trl.md
  - porting.md
  - troubleshooting.md
  - formats.md
  - limits.md
  - architecture.md
  - reference.md
  - changelog.md
