"""Checks of logged curves, such as returns and losses."""
