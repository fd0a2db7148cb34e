"""Makes and measures the checkpoints that weightsurgery operates on. It needs the `train` extra."""
