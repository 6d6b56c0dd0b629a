"""Learning algorithms, and the training run that any of them works in."""
