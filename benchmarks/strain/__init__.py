"""Kills, hostile machines and sizes. docs/strain.md has the method and the figures."""
