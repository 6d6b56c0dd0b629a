"""The page. Views draw snapshots and send settings; only they import Panel."""
