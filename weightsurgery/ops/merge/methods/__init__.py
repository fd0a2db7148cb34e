"""The merge methods. A module here lists its own as `METHODS`, and every command then has them."""
