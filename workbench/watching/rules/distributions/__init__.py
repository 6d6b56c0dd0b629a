"""Checks of how a script normalises, draws from, scores and compares its distributions."""
