"""Soft actor-critic. The algorithm is in `update.py`, and the public object in `agent.py`."""
