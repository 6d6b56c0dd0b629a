"""The parts of the on-policy trainer in `learn/ppo.py`."""
