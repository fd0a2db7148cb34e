"""What only one library or family of models knows about its checkpoints."""
