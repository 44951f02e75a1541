site_name: canopy-curator
site_description: Repair and train tool-using LLM agents, and prove each repair by replay.
use_directory_urls: false  # The built site also opens from disk.
exclude_docs: hooks/
hooks:
  - docs/hooks/reference.py

theme:
  name: material
  font: false  # Nothing is fetched from the network.
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - tutorial.md
  - Set up:
      - how-to/install.md
      - how-to/models.md
      - how-to/endpoints.md
  - Bring tasks and failures:
      - how-to/own-agent.md
      - how-to/own-world.md
      - how-to/bfcl.md
      - how-to/appworld.md
      - how-to/swe.md
      - how-to/import-logs.md
  - Repair and measure:
      - how-to/repair.md
      - how-to/read-results.md
      - how-to/evaluate.md
      - how-to/python.md
  - Train:
      - how-to/improve-agent.md
      - how-to/train-curator.md
      - how-to/train-actor.md
      - how-to/campaign.md
      - how-to/workbench.md
      - how-to/scale.md
      - how-to/vllm.md
      - how-to/ray.md
  - Concepts:
      - concepts/overview.md
      - concepts/glossary.md
      - concepts/replay.md
      - concepts/faults.md
      - concepts/containment.md
      - concepts/training.md
      - concepts/starter-kit.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/api.md
      - reference/files.md
      - reference/log-formats.md
      - reference/metrics.md
      - reference/limits.md
      - reference/results.md
      - reference/benchmarks.md
      - reference/status.md
      - CHANGELOG.md
  - development.md
