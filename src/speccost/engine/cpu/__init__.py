"""The ops on NumPy arrays, compiled by Numba."""
