"""PPO and A2C, for one agent or for many in several roles. The algorithm is in `trainer.py`."""
