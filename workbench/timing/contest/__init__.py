"""Races one subject, a sampler or an environment, against the usual ones and ours."""
