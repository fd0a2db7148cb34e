"""What a fine-tune changed: its updates, bound to their source, aligned with a target and moved there."""
