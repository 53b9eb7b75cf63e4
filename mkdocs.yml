site_name: nemo-rl-moe
site_description: RL post-training for Mixture-of-Experts models, on Ray, Megatron-Core and vLLM
# Links end in .html, so the built site also works when it is opened as files.
use_directory_urls: false

theme:
  name: material
  font: false  # the theme would load its fonts from another host
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

# `mkdocs build --strict` fails on each of these warnings.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Start:
      - From your data to an exported model: tutorial.md
      - A model that uses a tool: walkthrough.md
      - first-cluster-run.md
      - nemo-rl.md
  - Guides:
      - recipes.md
      - data.md
      - agents.md
      - endpoint.md
      - sft.md
      - preferences.md
      - ppo.md
      - distillation.md
      - runs.md
      - diagnosing.md
      - mismatch.md
      - checkpoints.md
      - layouts.md
      - memory.md
      - generation.md
      - asynchronous.md
      - clusters.md
      - gpu.md
  - Reference:
      - keys.md
      - algorithms.md
      - families.md
      - mtp.md
      - moe-layer.md
      - performance.md
      - limits.md
      - architecture.md
      - glossary.md
