"""Merges several fine-tunes of one base into one model."""
