site_name: refusal_subspace
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [tables, pymdownx.superfences, pymdownx.highlight, { toc: { permalink: true } }]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_toc_entry: false
            show_bases: false
            separate_signature: true
            heading_level: 3
nav:
  - Concepts: index.md
  - How to:
      - Your data: your-data.md
      - Your model: your-model.md
      - Model families: families.md
      - Judges: judges.md
      - Large runs: large-runs.md
  - Methods:
      - From the papers to the calls: paper-map.md
      - Geometry: geometry.md
      - Edits, selection and patching: causal.md
      - Task steering: steering.md
  - Results:
      - The two studies: results.md
      - Speed: speed.md
  - Reference:
      - API: api.md
      - File formats: formats.md
      - Citing: citing.md
      - Contributing: contributing.md
