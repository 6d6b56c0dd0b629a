"""The statistical tests of an audit: counts and sums in, findings out. No torch."""
