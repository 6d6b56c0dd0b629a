"""Runs the checks on what users already have: their files, and their environments."""
