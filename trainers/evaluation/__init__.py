"""Scoring detectors, and looking at what they find."""
