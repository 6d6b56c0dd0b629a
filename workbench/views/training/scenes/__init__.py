"""What the Training view shows of a run beside its curves: one module for each kind of run."""
