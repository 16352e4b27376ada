site_name: causal
site_description: Fast, exact causal interventions on Hugging Face language models
theme:
  name: material
  font: false
exclude_docs: "*.py"
nav:
  - Which question, which function: index.md
  - Basics:
      - Prompts and metrics: prompts.md
      - Sites and edits: sites.md
      - Looking inside: inside.md
      - Results, statistics and figures: results.md
      - Models: models.md
      - Model families: families.md
      - Hybrids and experts: experts.md
      - Fine-tunes and quantised models: finetunes.md
      - Images and sound: media.md
      - Coming from TransformerLens or nnsight: migrating.md
  - Methods:
      - Patching: patching.md
      - Counterfactual text: counterfactuals.md
      - Mediation and tracing: mediation.md
      - Generation and steering: generation.md
      - Reasoning: reasoning.md
      - Circuits: circuits.md
      - Neurons and features: node-circuits.md
      - The circuit explorer: explorer.md
      - Attribution: attribution.md
      - Decomposition and guided gradients: decomposition.md
      - Learned masks: masks.md
      - Rationales: rationales.md
      - Which method should I use?: audit.md
      - Concepts: concepts.md
      - Concept sensitivity: tcav.md
      - Syntax trees: syntax.md
      - Which layers hold a label: layers.md
      - Sparse bases: bases.md
      - Roles of heads: roles.md
      - Training data: influence.md
  - Big jobs: scaling.md
  - Reproductions: reproductions.md
  - Benchmarks: benchmarks.md
  - Stored formats: formats.md
  - API reference: api.md
  - Architecture: architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # Docstrings get their shared arguments on import.
            extensions: [docs/runtime_docstrings.py]
            show_source: false
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            heading_level: 3
            merge_init_into_class: true
            inherited_members: true
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
markdown_extensions:
  - pymdownx.superfences
validation:
  anchors: warn
