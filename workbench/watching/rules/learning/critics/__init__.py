"""Checks the rows of a temporal-difference update against the logged transitions."""
