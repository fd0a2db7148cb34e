"""Linear algebra as plain functions, written once for NumPy arrays and torch tensors."""
