"""The safetensors container, read and written by byte range."""
