"""Experiment configs. Each file defines `get_config()`."""
