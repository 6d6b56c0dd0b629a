"""Hooks into the script's libraries, which turn what the script does into events."""
