"""The Debug tab: watched scripts, files and environments."""
