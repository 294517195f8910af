"""Analysis of a run: `load`, plots, the label audit and the report."""
