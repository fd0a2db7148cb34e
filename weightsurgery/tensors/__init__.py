"""Tensors as lazy handles: reading them by range, viewing them in other shapes, and their precision."""
