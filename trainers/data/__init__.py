"""Labelled images: reading, selecting, restyling."""
