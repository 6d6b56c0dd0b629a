"""Drives a sampler through the checks, counting beside the data."""
