"""Estimates which labels are wrong, and what the true classes are. Operates on plain arrays."""
