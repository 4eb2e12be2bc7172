site_name: kernax
site_description: Kernel ridge and Gaussian-process regression in JAX, tuned by gradient

theme: readthedocs

nav:
  - index.md
  - estimators.md
  - forecasts.md
  - experiments.md
  - kernels.md
  - likelihoods.md
  - tuning.md
  - solvers.md
  - distributed.md
  - precision.md
  - jax.md
  - migrating.md
  - saving.md
  - benchmarks.md
  - architecture.md
  - api.md

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - admonition
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members_order: source
            merge_init_into_class: true
            # Equinox modules and scikit-learn's subclasses have no __init__ of their own to check `Args` against.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_"]
