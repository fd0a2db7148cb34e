"""One function for each command. Each builds plans, and has the engine carry them out."""
