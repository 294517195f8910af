"""Performance and accuracy benchmarks. `python -m benchmarks` runs the performance suites."""
