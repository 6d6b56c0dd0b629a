"""Judges returned log-probabilities, and names the cause of wrong ones from their pattern.

`judging.py` compares values. The other modules work out the right ones, and what each usual mistake
would give.
"""
