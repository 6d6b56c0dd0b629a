"""One file for each family of faults. `rule.py` says what a rule is, and finds these files."""
