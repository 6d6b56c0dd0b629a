"""What can be audited. `opening.py` chooses among the kinds, and `base.py` is their interface."""
