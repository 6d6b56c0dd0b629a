"""Follows the address of a tensor from the script into native code."""
