"""The audit of a sampler: probes draw from a subject, and statistics judge the draws."""
