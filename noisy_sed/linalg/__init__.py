"""Linear algebra on NumPy arrays: distances, neighbour search and kernel ridge regression."""
