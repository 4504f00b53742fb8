site_name: ipu-estimator
site_description: TensorFlow's Estimator and Graphcore's IPU programming model, on JAX.
site_dir: build/site
use_directory_urls: false  # The pages can then be read from disk, with no server.
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false  # The theme would fetch its fonts from another host.
  features: [content.code.copy, navigation.footer]

# With `--strict`, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/extensions.py]
            filters: public  # A module shows what is in its `__all__`.
            docstring_options:
              warn_missing_types: false
              returns_named_value: false
              returns_multiple_items: false
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            preload_modules: [ipu_ops]  # `ipu_estimator` offers one of its functions.
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Guides:
      - guides/tensorflow.md
      - guides/ipu-programs.md
      - guides/train.md
      - guides/data.md
      - guides/several-ipus.md
      - guides/large-models.md
      - guides/training-loop.md
      - guides/fine-tuning.md
      - guides/two-optimizers.md
      - guides/debugging.md
      - guides/serving.md
      - guides/onnx.md
      - guides/speed.md
  - Concepts: concepts.md
  - Reference:
      - reference/tensorflow.md
      - reference/estimator.md
      - reference/checkpoints.md
      - reference/storage.md
      - reference/export.md
      - reference/serving.md
      - reference/hooks.md
      - reference/configuration.md
      - reference/layers.md
      - reference/keras.md
      - reference/lookups.md
      - reference/optimizers.md
      - reference/metrics.md
      - reference/onnx.md
      - reference/programs.md
      - reference/data.md
      - reference/parallel.md
      - reference/popart.md
      - reference/popart-options.md
      - reference/popart-operators.md
      - reference/kernels.md
      - reference/profiling.md
      - reference/command-line.md
  - Porting: porting.md
  - Differences and limits: differences.md
  - Performance: performance.md
  - Architecture: architecture.md
  - Internals: internals.md
  - The tuned route: tuned-route.md
