"""The `train` and `prepare` commands."""
