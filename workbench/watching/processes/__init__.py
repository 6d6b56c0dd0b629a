"""Follows all the Python processes of a run, and joins what they find into one report.

`journal`, `inheritance`, `waiting` and `loading` run in every Python that the run starts, before
any of its own code. So they import only what Python has loaded by then, and each other.
"""
