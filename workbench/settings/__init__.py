"""Settings and snapshots: all that the views and the engine share. No torch."""
