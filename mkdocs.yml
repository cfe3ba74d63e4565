site_name: lipreg
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
markdown_extensions:
  - tables
  - pymdownx.superfences
nav:
  - index.md
  - Methods:
      - methods/projection.md
      - methods/spectral-normalization.md
      - methods/l2.md
      - methods/darc1.md
      - methods/lcnn.md
      - methods/jacobian.md
      - methods/dropout.md
      - choosing-a-bound.md
  - Guides:
      - guides/fine-tuning.md
      - guides/transformers.md
      - guides/wgan.md
      - guides/whole-network.md
      - guides/penalty-callback.md
      - guides/compare-regularizers.md
      - guides/certified-accuracy.md
  - Measuring:
      - norms.md
      - bounds.md
      - dashboard.md
  - Experiments:
      - data.md
      - models.md
      - studies.md
      - predicting.md
      - benchmarks.md
      - results.md
      - speed.md
  - Reference:
      - api.md
      - compatibility.md
      - comparison.md
      - departures.md
      - architecture.md
