"""Which formula a rollout's advantages and returns follow. `check.py` is the way in."""
