"""Readers of what other people write: pasted tables and config files."""
