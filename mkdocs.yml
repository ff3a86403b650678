# Read by Zensical. `make docs` gathers the pages in build/manual, and writes the site to build/site.
site_name: Counterfoil
site_description: One gate and one replayable log for a company's AI agents.
docs_dir: build/manual
site_dir: build/site

validation:
  invalid_links: true
  invalid_link_anchors: true

theme:
  font: false  # or every page would fetch its fonts from Google
  logo: images/icon.svg
  favicon: images/icon.svg
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight

extra_css:
  - site.css

markdown_extensions:
  - tables
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences

nav:
  - Home: index.md
  - Learn:
      - first-application.md
      - concepts.md
      - testing.md
      - tutorial.md
  - Recipes:
      - recipes/fastapi.md
      - recipes/django.md
      - recipes/notebook.md
      - recipes/filter-rows.md
      - recipes/chat-while-waiting.md
      - recipes/cut-off.md
      - recipes/bill-a-tenant.md
      - recipes/upgrade-a-fleet.md
  - Reference:
      - Agents:
          - defining-agents.md
          - runs.md
          - tools.md
          - values.md
          - models.md
          - mcp.md
          - workflows.md
      - Outside agents:
          - gates.md
          - frameworks.md
          - serving.md
      - Chat:
          - chat.md
          - ag-ui.md
          - conversations.md
          - files.md
      - Authority:
          - scopes.md
          - relations.md
          - relation-files.md
          - delegation.md
          - tokens.md
          - bounds.md
          - propose.md
      - The log:
          - console.md
          - replay.md
          - feed.md
          - events.md
      - Operating:
          - commands.md
          - operations.md
          - recovery.md
          - deployment.md
          - upgrading.md
          - telemetry.md
          - databases.md
          - store.md
          - snapshots.md
      - Design:
          - security.md
          - tested.md
          - architecture.md
          - simulator.md
          - benchmarks.md
