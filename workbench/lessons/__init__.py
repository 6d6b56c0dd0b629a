"""Lessons: reading their texts and goals, and running their experiments."""
