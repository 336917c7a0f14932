# Zensical reads this file.
site_name: tasksuite
# `make docs` copies the tracked files here, so that the site has the same relative links as the repository.
docs_dir: build/site-source
site_dir: build/site
use_directory_urls: false

theme:
  font: false
  features: [content.code.copy, navigation.sections, navigation.top]

extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/unpacked]
          options:
            docstring_style: google
            docstring_section_style: list
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]

nav:
  - Home: README.md
  - Getting started:
      - docs/index.md
      - docs/gallery.md
  - Tutorials:
      - docs/tutorials/my-data.md
      - docs/tutorials/my-family.md
      - docs/tutorials/my-learner.md
      - docs/tutorials/my-environment.md
  - How-to guides:
      - docs/how-to/train-and-evaluate.md
      - docs/how-to/control-training.md
      - docs/how-to/studies.md
      - docs/how-to/transductive.md
      - docs/how-to/predict.md
      - docs/how-to/teach.md
      - docs/how-to/own-data.md
      - docs/how-to/backbones.md
      - docs/how-to/write-a-family.md
      - docs/how-to/write-a-learner.md
      - docs/how-to/write-a-sampler.md
      - docs/how-to/extend-maml.md
      - docs/how-to/scale.md
  - Concepts:
      - docs/concepts/glossary.md
      - docs/concepts/protocol.md
      - docs/concepts/scores.md
      - docs/concepts/leaks.md
      - docs/concepts/runs.md
      - docs/concepts/semi-supervised.md
      - docs/concepts/active.md
      - docs/concepts/generation.md
      - docs/concepts/meta-rl.md
      - docs/concepts/architecture.md
  - Reference:
      - docs/reference/options.md
      - docs/reference/refused-options.md
      - docs/reference/api.md
      - docs/reference/families.md
      - docs/reference/image-data.md
      - docs/reference/environments.md
      - docs/reference/karel.md
      - docs/reference/applied.md
      - docs/reference/tables.md
      - docs/reference/learners.md
      - docs/reference/more-learners.md
      - docs/reference/references.md
      - docs/reference/pairs.md
      - docs/reference/speed.md
  - Results:
      - experiments/results/README.md
      - experiments/studies/README.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
