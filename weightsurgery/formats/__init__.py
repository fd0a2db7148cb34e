"""The files that models and fine-tunes come in. A module or package here reads one format, and may write it."""
