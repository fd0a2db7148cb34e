"""Checkpoints on disk and in memory: finding, reading, matching and writing them."""
