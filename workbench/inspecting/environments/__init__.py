"""`workbench check-env`: drives an environment, and hands what it did to the checks."""
