"""Shortens the pauses that every tab shares: one tab's opening, and one's closing."""
