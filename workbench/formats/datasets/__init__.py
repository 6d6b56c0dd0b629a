"""Logged transitions: one form in memory, read from and written to other layouts."""
