"""The scripts that a researcher would write instead. They use nothing of weightsurgery."""
