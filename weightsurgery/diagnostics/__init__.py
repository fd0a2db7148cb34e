"""Measurements of checkpoints and residuals, and their views as text, JSON and HTML."""
