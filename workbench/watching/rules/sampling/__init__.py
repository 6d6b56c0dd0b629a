"""Rules about how actions are drawn, and whether the update scores the same distribution."""
