"""Self-contained HTML pages for runs, studies and traces, and a study's tables. `assets/` has the pages' sources."""
