"""Rules that compare an update with what really happened in the environment."""
