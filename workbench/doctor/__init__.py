"""Finds out which devices and compilers work on this machine."""
