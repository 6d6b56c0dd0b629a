"""Judging what an environment did: recorded steps and starts in, findings out."""
