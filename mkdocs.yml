site_name: gpuq
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - How-to guides:
      - how-to/trainers.md
      - how-to/saving.md
      - how-to/environments.md
      - how-to/experiments.md
      - how-to/nodes.md
      - how-to/pools.md
      - how-to/sharing.md
      - how-to/monitoring.md
      - how-to/deployment.md
      - how-to/upgrading.md
      - how-to/troubleshooting.md
  - Reference:
      - reference/command-line.md
      - reference/options.md
      - reference/jobs.md
      - reference/scheduling.md
      - reference/settings.md
      - reference/api.md
      - reference/http.md
      - reference/formats.md
      - reference/glossary.md
  - Explanation:
      - explanation/job-states.md
      - explanation/promises.md
      - explanation/checkpoints.md
      - explanation/recovery.md
      - explanation/rentals.md
      - explanation/architecture.md
      - explanation/security.md
      - explanation/performance.md
      - explanation/scaling.md
      - explanation/comparison.md
  - contributing.md
