"""Checks of logged transitions."""
