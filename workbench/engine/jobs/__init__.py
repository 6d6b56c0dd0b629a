"""Jobs: each does a bounded slice of work at a time, and describes itself in a snapshot."""
