"""The console: pages for approvers and auditors. It uses only the orchestrator's public methods."""
