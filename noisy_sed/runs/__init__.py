"""Run directories: layout, checkpoints, results and compatibility."""
