"""Runs per-seed functions on devices: sharding, batch loading and inference."""
