site_name: clmpy
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - autorefs: { link_titles: false }
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: { warn_unknown_params: false }
            filters: ["!^_", "!^document$"]
            heading_level: 3
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Worked examples: [tutorial.md, mixed.md, trial.md, questionnaire.md, raters.md, surveys.md, sensory.md, anchored.md]
  - Topics: [data.md, tests.md, prediction.md, after-the-fit.md, tables.md, plots.md, frames.md, ecosystem.md]
  - Switching: [from-r.md, from-statsmodels.md]
  - Trust: [methods.md, calibration.md, performance.md, troubleshooting.md, limits.md]
  - reference.md
  - architecture.md
