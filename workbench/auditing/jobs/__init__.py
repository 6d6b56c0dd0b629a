"""The jobs behind the audit, and behind the Sampler and Randomness views."""
