"""The Runs tab: the list of all runs, and the folders that it follows."""
