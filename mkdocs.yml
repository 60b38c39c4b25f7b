site_name: invfold
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - Overview: index.md
  - Tutorials:
      - Audit a solver: audit.md
      - Improve it with a projector: projection.md
      - Uncertainty manifolds: uncertainty.md
      - The deblurring demo: demo.md
  - Guides:
      - Reading a report: report.md
      - What works on which solver: solvers.md
      - Data sets and clusters: datasets.md
      - Files: files.md
  - Methods and results:
      - How an audit works: methods.md
      - Adversarial projections: projection-results.md
      - Performance: performance.md
  - Reference:
      - Python API: api.md
      - Commands: commands.md
      - Architecture: architecture.md
      - Contributing: contributing.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            inherited_members: [save, report, figures]
            show_source: false
            separate_signature: true
            members_order: source
            docstring_options: {warnings: false}
