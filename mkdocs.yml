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
            extensions: [docs/api/extensions.py]
            filters: public  # A module shows what is in its `__all__`.
            docstring_options:
              warn_missing_types: false
              returns_named_value: false
              returns_multiple_items: false
            docstring_section_style: list
            merge_init_into_class: true
            preload_modules: [ipu_ops]  # `ipu_estimator` offers one of its functions.
            separate_signature: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_source: false

nav:
  - Tour: index.md
  - Concepts: concepts.md
  - Estimators:
      - estimator.md
      - pipeline_estimator.md
      - configuration.md
      - hooks.md
      - metrics.md
      - validation.md
      - restoring.md
      - export.md
      - guarantees.md
      - files.md
  - Programs:
      - programs.md
      - datasets.md
      - feeds.md
      - strategy.md
  - Models:
      - layers.md
      - ops.md
      - optimizers.md
      - mixed_precision.md
      - onnx.md
  - Many IPUs:
      - replicas.md
      - pipelines.md
      - sharding.md
      - hosts.md
      - transformer.md
  - Tools:
      - command-line.md
      - measuring.md
      - reports.md
      - event-trace.md
  - PopART:
      - popart.md
      - popart-models.md
      - popart-operators.md
      - popart-options.md
      - popart-torch.md
  - Porting:
      - porting.md
      - differences.md
  - Inside:
      - performance.md
      - architecture.md
  - API:
      - api/ipu_estimator.md
      - api/ipu_estimator.gcprofile.md
      - api/ipu_estimator.hooks.md
      - api/ipu_estimator.ipu.md
      - api/ipu_estimator.metrics.md
      - api/ipu_estimator.popart.md
      - api/ipu_estimator.popart.torch.md
      - api/ipu_estimator.summary.md
      - api/ipu_ops.md
      - api/ipu_ops.errors.md
      - api/ipu_ops.layers.md
      - api/ipu_ops.losses.md
      - api/ipu_ops.nn.md
      - api/ipu_ops.optimizers.md
      - api/ipu_ops.profiling.md
      - api/ipu_ops.utils.md
