"""Offline RL: DQN from logs is in `dqn.py`, and off-policy evaluation in `evaluation.py`."""
