"""The run folder: write it, follow it, list them."""
