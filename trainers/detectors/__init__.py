"""One small interface over the detectors of transformers."""
