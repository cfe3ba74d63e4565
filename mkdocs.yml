# Zensical builds the manual from this file.
site_name: lipreg
use_directory_urls: false # so that site/index.html works without a server
theme:
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [copying.css]
plugins:
  - search:
      separator: '[\s,:!=\[\]()\\"`/]+|\.(?!\d)' # not at - or _, which are parts of options and names
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
markdown_extensions:
  - tables
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences
nav:
  - Start:
      - index.md
      - install.md
      - goals.md
  - Guides:
      - guides/robustness.md
      - guides/certified-accuracy.md
      - guides/high-rates.md
      - guides/keep-learning.md
      - guides/fine-tuning.md
      - guides/transformers.md
      - guides/wgan.md
      - guides/whole-network.md
      - guides/penalty-callback.md
      - guides/compare-regularizers.md
  - Methods:
      - Projection: methods/projection.md
      - Spectral normalization: methods/spectral-normalization.md
      - methods/l2.md
      - methods/darc1.md
      - methods/lcnn.md
      - methods/jacobian.md
      - methods/dropout.md
      - choosing-a-bound.md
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
      - commands.md
      - api/callbacks.md
      - api/measuring.md
      - api/loops.md
      - api/experiments.md
      - compatibility.md
      - comparison.md
      - departures.md
      - architecture.md
