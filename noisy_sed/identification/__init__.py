"""The `openset` and `label` commands: from a config and vector files to a run directory."""
