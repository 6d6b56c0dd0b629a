"""`workbench check-env`. `job.py` lists its stages; each family of checks has a module."""
