"""The Training tab: curves of runs, a scene for each preset, and comparisons."""
