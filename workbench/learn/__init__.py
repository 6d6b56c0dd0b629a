"""The on-policy trainer and its parts."""
