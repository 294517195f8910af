"""File access: paths, atomic writes, locks, tables, downloads and vector files."""
