"""Soft actor-critic: the agent that a simulation drives, and the learner that trains it."""
