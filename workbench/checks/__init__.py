"""Arrays in, findings out: no files, no page, no processes."""
