"""Moves a fine-tune to any base, by distillation on a few unlabelled samples."""
