"""Readers of what other people write: tensors, bytes, logs, tables and config files."""
